#include "tensorway/torch/detail/reply.h"

#include "autograd/forward.h"
#include "in_place.h"
#include "profiling.h"

namespace tensorway::rpc::detail {

struct Ambience::Scope::Profiling : CalleeProfile::Scope {
  using CalleeProfile::Scope::Scope;
};

Ambience::Scope::Scope(const Ambience& ambience)
    : autograd_(ambience.context),
      profiling_(ambience.profile ? std::make_unique<Profiling>(ambience.profile) : nullptr) {}

Ambience::Scope::~Scope() = default;

Ambience Ambience::current() { return {AutogradScope::current(), CalleeProfile::current()}; }

Message Reply::seal(Parcel result) const {
  if (result.type == MessageType::EXCEPTION) return Message::exception(result.payload);
  SendBuffers send_buffers;
  // In a call to this worker itself, a borrowed result may lie in the very targets.
  if (!result.unwritten) {
    send_buffers.snapshot(*agent_, result.tensors, result.spent,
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
  if (ambience_.context) wrap_response(*ambience_.context, response, result.tensors, grad_enabled_);
  return response;
}

Message Outcome::seal(const Reply& reply, bool for_python) const {
  return reply.seal(encode(for_python, reply.agent().config().max_nesting));
}

void Reply::send(Message sealed) {
  if (ambience_.profile) ambience_.profile->finish(sealed);
  std::exchange(responder_, nullptr)->respond(std::move(sealed));
}

void Reply::run_or_fail(c10::function_ref<void()> work) {
  const Ambience::Scope scope(ambience_);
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
    reply.run_or_fail([&] { work(reply); });
  });
}

void Reply::keep(std::shared_ptr<Outcome> outcome) {
  // Respond before setting the value, so that the caller has its reference confirmed before it can fetch.
  send(seal({.type = MessageType::REMOTE_RET}));
  std::exchange(target_, {})->set_value(std::move(outcome));
}

void Reply::fail(const std::string& reason, ErrorKind kind) {
  if (!responder_) return;
  if (target_) std::exchange(target_, {})->set_failure(Error(kind, reason));
  send({.payload = reason, .error = kind});
}

}  // namespace tensorway::rpc::detail
