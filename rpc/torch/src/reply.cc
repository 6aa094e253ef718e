#include "tensorway/torch/detail/reply.h"

#include "autograd/forward.h"
#include "in_place.h"
#include "profiling.h"
#include "tensorway/rpc/detail/waiting.h"

namespace tensorway::rpc::detail {

struct CallContext::Scope::Profiling : CalleeProfile::Scope {
  using CalleeProfile::Scope::Scope;
};

CallContext::Scope::Scope(const CallContext& call_context)
    : autograd_(call_context.context),
      profiling_(call_context.profile ? std::make_unique<Profiling>(call_context.profile) : nullptr) {}

CallContext::Scope::~Scope() = default;

CallContext CallContext::current() { return {AutogradScope::current(), CalleeProfile::current()}; }

Message Reply::make_response(UnencodedMessage result) const {
  if (result.type == MessageType::EXCEPTION) return Message::exception(result.payload);
  SendBuffers send_buffers;
  // In a call to this worker itself, a borrowed result may lie in the very targets.
  if (!result.skip_snapshot) {
    send_buffers.snapshot(*agent_, result.tensors, result.temporaries,
                          /*honor_borrowed=*/!in_place_ || responder_->caller().id != agent_->self().id);
  }
  InPlaceRequest::InPlaceBuffers in_place;
  try {
    if (in_place_) in_place = in_place_->extract(result, send_buffers);
  } catch (const InvalidArgument& mismatch) {
    return {.payload = mismatch.what(), .error = mismatch.kind()};
  }
  Message response{
      .type = result.type, .payload = std::move(result.payload), .references = std::move(result.references)};
  attach_tensors(response, result.tensors, send_buffers);
  if (response.type != response_type_) wrap(response, response_type_);
  if (in_place_) {
    response.tensors.insert(response.tensors.end(), in_place.buffers.begin(), in_place.buffers.end());
    response.in_place = !in_place.buffers.empty();
    wrap(response, MessageType::IN_PLACE_RESP, in_place.fields);
  }
  if (call_context_.context) wrap_response(*call_context_.context, response, result.tensors, grad_enabled_);
  return response;
}

Message RRefValue::make_response(const Reply& reply, bool for_python) const {
  return reply.make_response(encode(for_python, reply.agent().config().max_nesting));
}

void Reply::send(Message response) {
  if (call_context_.profile) call_context_.profile->finish(response);
  std::exchange(responder_, nullptr)->respond(std::move(response));
}

void Reply::run_or_fail(c10::function_ref<void()> work) {
  const CallContext::Scope scope(call_context_);
  try {
    work();
  } catch (const c10::Error& error) {
    fail(error.what_without_backtrace());
  } catch (const Error& error) {
    // A time-out keeps its kind, such as that of the call that was to create a value.
    fail(error.what(), error.kind() == ErrorKind::kTimedOut ? error.kind() : ErrorKind::kRemote);
  } catch (const std::exception& error) {
    fail(error.what());
  }
}

void Reply::post(std::function<void(Reply&)> work) {
  const std::shared_ptr<const Agent> agent = agent_;
  agent->post([reply = std::move(*this), work = std::move(work)]() mutable {
    const CallScope scope(reply.responder());
    reply.run_or_fail([&] { work(reply); });
  });
}

void Reply::resume_when_created(const Reference& value, std::function<void(Reply&)> work) {
  auto waiting = std::make_shared<Waiting>(value, Waiting::How::kSuspended);
  resume(value.value(), [waiting = std::move(waiting), work = std::move(work)](Reply& reply) mutable {
    waiting.reset();
    work(reply);
  });
}

void Reply::set_rref_value(std::shared_ptr<RRefValue> outcome) {
  // Respond before setting the value, so that the caller has its reference confirmed before it can fetch.
  send(make_response({.type = MessageType::REMOTE_RET}));
  std::exchange(target_, {})->set_value(std::move(outcome));
}

void Reply::fail(const std::string& reason, ErrorKind kind) {
  if (!responder_) return;
  if (target_) std::exchange(target_, {})->set_failure(Error(kind, reason));
  send({.payload = reason, .error = kind});
}

}  // namespace tensorway::rpc::detail
