#include "tensorway/torch/detail/server.h"

#include "autograd/backward.h"
#include "autograd/forward.h"
#include "codec/values.h"
#include "in_place.h"
#include "profiling.h"
#include "tensorway/torch/detail/thread_state.h"
#include "tensorway/torch/devices.h"
#include "tensorway/torch/tensors.h"

namespace tensorway::rpc::detail {
namespace {

/// What an operator or a function of torch's has thrown.
class TorchFailure final : public RRefValue {
 public:
  explicit TorchFailure(const c10::Error& error) : response_(write_error(error)) {}

  [[nodiscard]] UnencodedMessage encode(bool /*for_python*/, std::size_t /*max_nesting*/) const override {
    return response_;
  }
  [[nodiscard]] bool is_error() const override { return true; }
  [[nodiscard]] c10::IValue to_ivalue() const override { return read_result(response_.as_decoded(), 0); }

 private:
  const UnencodedMessage response_;
};

Reference take_last(std::span<const Reference>& references) {
  wire::require(!references.empty(), "a reference is missing");
  Reference last = references.back();
  references = references.first(references.size() - 1);
  return last;
}

void map_arguments(NamedCall& call, c10::function_ref<c10::IValue(const c10::IValue&)> change) {
  for (Argument& argument : call.arguments) {
    if (auto* value = std::get_if<c10::IValue>(&argument.value)) *value = map_leaves(*value, change);
  }
}

}  // namespace

/// Fetches the values of a call's `RRef` arguments and then runs the call, holding no thread while it waits.
/// Owned by the thread that runs its current step.
class Server::RRefResolver : public std::enable_shared_from_this<RRefResolver> {
 public:
  RRefResolver(std::shared_ptr<Server> server, const Definition& definition, NamedCall call)
      : server_(std::move(server)), definition_(definition), call_(std::move(call)) {
    std::vector<at::Tensor> tensors;
    map_arguments(call_, [&](const c10::IValue& leaf) {
      if (leaf.isTensor()) tensors.push_back(leaf.toTensor());
      if (leaf.isRRef()) add(RRef(leaf));
      return leaf;
    });
    if (const auto& streams = server_->agent().streams(); !streams->empty())
      handover_ = {streams, device_memory_of(tensors)};
  }

  void resume(Reply& reply) {
    const auto again = [self = shared_from_this()](Reply& moved) { self->resume(moved); };
    for (const auto& [id, source] : sources_) {
      if (source.owned.valid() && !source.owned.done()) return reply.resume(source.owned, again);
      if (source.fetched.valid() && !source.fetched.done()) return reply.resume(source.fetched, again);
    }
    handover_.take();
    const auto with_values = [this](const NamedCall& /*unresolved*/) {
      map_arguments(call_,
                    [this](const c10::IValue& leaf) { return leaf.isRRef() ? value_of(RRef(leaf)) : leaf; });
      return definition_.run(call_);
    };
    server_->run({with_values, /*resolves_rrefs=*/false, definition_.is_operator}, call_, reply);
  }

 private:
  struct Source {
    Future<SharedValue> owned;
    Future<Message> fetched;
    std::optional<c10::IValue> value;
  };

  void add(const RRef& rref) {
    const Reference& reference = RRefAccess::reference(rref);
    const auto [entry, fresh] = sources_.try_emplace(reference.id());
    if (!fresh) return;
    if (reference.is_owner()) {
      entry->second.owned = reference.value();
    } else {
      entry->second.fetched = RRefAccess::fetch(rref, false, {.timeout = server_->autograd().timeout}).result;
    }
  }

  c10::IValue value_of(const RRef& rref) {
    Source& source = sources_.at(RRefAccess::reference(rref).id());
    if (!source.value) {
      source.value = rref.is_owner()
                         ? rref.local_value()
                         : read_result(decode_response(source.fetched.get()), server_->max_nesting());
    }
    return *source.value;
  }

  const std::shared_ptr<Server> server_;
  const Definition& definition_;
  NamedCall call_;
  std::map<ReferenceId, Source> sources_;
  Streams::Handover handover_;
};

Server::Server(Agent& agent, Timeout timeout, FrontEnd front_end)
    : autograd_(
          std::make_shared<Autograd>(agent.borrow(), timeout, front_end.run_code, front_end.find_leaves)),
      front_end_(std::move(front_end)),
      max_nesting_(agent.config().max_nesting) {}

std::shared_ptr<Server> Server::start(Agent& agent, Timeout timeout, FrontEnd front_end) {
  using enum MessageType;
  auto server = std::make_shared<Server>(agent, timeout, std::move(front_end));
  for (const MessageType type : {SCRIPT_CALL, PYTHON_CALL, SCRIPT_REMOTE_CALL, PYTHON_REMOTE_CALL,
                                 SCRIPT_RREF_FETCH_CALL, PYTHON_RREF_FETCH_CALL, FORWARD_AUTOGRAD_REQ,
                                 BACKWARD_AUTOGRAD_REQ, RUN_WITH_PROFILING_REQ, IN_PLACE_REQ}) {
    agent.handle_async(type, [server](Message request, Responder& responder) {
      Reply reply({server->autograd_, &server->agent()}, std::move(responder));
      reply.run_or_fail([&] { server->serve(request, reply); });
    });
  }
  return server;
}

void Server::define(const std::string& name, Definition definition) {
  const std::lock_guard lock(mutex_);
  if (!definitions_.emplace(name, std::move(definition)).second)
    throw InvalidArgument("a function named \"" + name + "\" is defined already");
}

void Server::serve(Message& request, Reply& reply) {
  using enum MessageType;
  Unwrapper unwrapper(request);
  std::span<const Reference> references = request.references;
  if (unwrapper.type == RUN_WITH_PROFILING_REQ)
    reply.call_context_.profile = std::make_shared<CalleeProfile>(unwrapper.unwrap(), agent().self());
  std::optional<std::string_view> autograd;
  if (unwrapper.type == FORWARD_AUTOGRAD_REQ) {
    autograd = unwrapper.unwrap();
    const JoinedContext joined = join_context(*autograd_, *autograd, [&] { return take_last(references); });
    reply.call_context_.context = joined.context;
    reply.grad_enabled_ = joined.grad_enabled;
  }
  if (unwrapper.type == IN_PLACE_REQ) {
    reply.in_place_ =
        std::make_shared<InPlaceRequest>(unwrapper.unwrap(), front_end_.find_tensors, max_nesting_);
    wire::require(response_type(unwrapper.type) != REMOTE_RET && unwrapper.type != BACKWARD_AUTOGRAD_REQ,
                  "only a result can land in place");
  }
  reply.response_type_ = response_type(unwrapper.type);
  if (reply.response_type_ == REMOTE_RET) reply.target_ = take_last(references);

  Contents contents = read_contents(unwrapper.payload, request.tensors);
  // Drop the message's hold on the buffers, so that an argument that is returned needs no snapshot.
  request.tensors.clear();
  if (autograd) attach_receive_nodes(*autograd, contents.tensors);
  DecodedMessage decoded{unwrapper.type, contents.payload, std::move(contents.tensors), references};
  const CallContext::Scope scope(reply.call_context_);
  switch (unwrapper.type) {
    case SCRIPT_CALL:
    case SCRIPT_REMOTE_CALL: {
      const bool has_references = !references.empty();
      return serve_named(read_call(std::move(decoded), max_nesting_), has_references, reply);
    }
    case PYTHON_CALL:
    case PYTHON_REMOTE_CALL:
      if (!front_end_.python_call)
        throw InvalidArgument("it has no Python; call an operator or one of its functions by name");
      return front_end_.python_call(std::move(decoded), reply);
    case SCRIPT_RREF_FETCH_CALL:
    case PYTHON_RREF_FETCH_CALL:
      return serve_fetch(RRefAccess::make(take_last(references)), unwrapper.type == PYTHON_RREF_FETCH_CALL,
                         reply);
    case BACKWARD_AUTOGRAD_REQ:
      return serve_backward(*autograd_, std::move(decoded), reply);
    default:
      throw InvalidMessage("malformed message: it wraps " + to_string(unwrapper.type));
  }
}

void Server::serve_named(NamedCall call, bool has_references, Reply& reply) {
  static const Definition operators{run_operator, /*resolves_rrefs=*/true, /*is_operator=*/true};
  const Definition* definition = &operators;
  {
    const std::shared_lock lock(mutex_);
    if (const auto found = definitions_.find(call.name); found != definitions_.end())
      definition = &found->second;
  }
  if (definition == &operators && front_end_.unknown_name && call.name.find("::") == std::string::npos)
    return front_end_.unknown_name(std::move(call), reply);
  if (!has_references || !definition->resolves_rrefs) return run(*definition, call, reply);
  std::make_shared<RRefResolver>(shared_from_this(), *definition, std::move(call))->resume(reply);
}

void Server::run(const Definition& definition, NamedCall& call, Reply& reply) const {
  c10::IValue result;
  try {
    // Saving all of a thread's state would add a tenth to the call of an operator, which needs only these two
    // guards.
    std::optional<FreshThreadState> thread_state;
    definition.is_operator ? at::init_num_threads() : void(thread_state.emplace());
    const c10::AutoGradMode grad_mode(c10::GradMode::is_enabled());
    const c10::impl::ForceDispatchKeyGuard dispatch_keys;
    result = definition.run(call);
  } catch (const c10::Error& error) {
    return reply.creates_rref() ? reply.set_rref_value(std::make_shared<TorchFailure>(error))
                                : reply.send(reply.make_response(write_error(error)));
  }
  if (reply.creates_rref()) return reply.set_rref_value(rref_value_of(agent(), std::move(result)));
  UnencodedMessage response = write_result(result, max_nesting_);
  // Drop the other owners first, since a tensor that only the response owns needs no snapshot.
  result = {};
  call.arguments.clear();
  reply.send(reply.make_response(std::move(response)));
}

void Server::serve_fetch(const RRef& rref, bool for_python, Reply& reply) {
  const Reference& value = RRefAccess::reference(rref);
  const auto send = [rref, for_python](Reply& to) {
    to.send(RRefAccess::outcome(rref, {}, nullptr)->make_response(to, for_python));
  };
  value.value().done() ? send(reply) : reply.resume_when_created(value, send);
}

}  // namespace tensorway::rpc::detail
