#include "tensorway/torch/detail/calls.h"

#include "autograd/forward.h"
#include "in_place.h"
#include "profiling.h"
#include "tensorway/rpc/detail/actors.h"
#include "tensorway/rpc/detail/waiting.h"
#include "tensorway/torch/tensors.h"

namespace tensorway::rpc::detail {
namespace {

/// The fields of the wrappers that a response has.
struct Wrappers {
  std::optional<std::string_view> autograd;
  std::string_view in_place;
};

Wrappers unwrap_response(Unwrapper& unwrapper) {
  Wrappers wrappers;
  if (unwrapper.type == MessageType::RUN_WITH_PROFILING_RESP) unwrapper.unwrap();
  if (unwrapper.type == MessageType::FORWARD_AUTOGRAD_RESP) wrappers.autograd = unwrapper.unwrap();
  if (unwrapper.type == MessageType::IN_PLACE_RESP) wrappers.in_place = unwrapper.unwrap();
  if (unwrapper.type == MessageType::SCRIPT_RREF_FETCH_RET ||
      unwrapper.type == MessageType::PYTHON_RREF_FETCH_RET)
    unwrapper.unwrap();
  return wrappers;
}

}  // namespace

PendingCall call(Agent& agent, WorkerId to, UnencodedMessage request, const SendOptions& options, Label label,
                 Delivery delivery) {
  Message message{.type = request.type,
                  .payload = std::move(request.payload),
                  .references = std::move(request.references)};
  {
    SendBuffers send_buffers;
    if (!request.skip_snapshot) send_buffers.snapshot(agent, request.tensors);
    attach_tensors(message, request.tensors, send_buffers);
  }
  if (!request.out.isNone()) wrap_in_place(message, request.out, delivery);
  const AutogradContextPtr context =
      request.type == MessageType::BACKWARD_AUTOGRAD_REQ ? nullptr : AutogradScope::current();
  const bool has_reference = context && wrap_request(*context, to, message, request.tensors);
  const std::shared_ptr<ProfiledCall> profiled =
      profiling() ? ProfiledCall::begin(message, label(), agent.self(), agent.worker(to)) : nullptr;

  PendingCall operation = agent.call(to, std::move(message), options, delivery);
  if (has_reference) watch_reference(context, to, operation.result);
  if (profiled) operation.result = profiled->follow(operation.result);
  return operation;
}

void wait_or_reclaim(Agent& agent, const PendingCall& call, InterruptCheck check) {
  try {
    const Waiting waiting(agent, call.id);
    call.result.wait(check);
  } catch (...) {
    agent.reclaim(call);
    throw;
  }
}

RRef remote(Agent& agent, WorkerId to, UnencodedMessage request, const SendOptions& options, Label label,
            CallDetails details) {
  const bool python = request.type == MessageType::PYTHON_CALL;
  request.type = python ? MessageType::PYTHON_REMOTE_CALL : MessageType::SCRIPT_REMOTE_CALL;
  const bool makes_actor = details.role == CallDetails::Role::kConstructor;
  Reference target =
      request.references.emplace_back(makes_actor ? reserve_actor(agent, to) : agent.reserve(to));
  if (makes_actor) details.actor = target.id();
  return RRefAccess::make(std::move(target),
                          call(agent, to, std::move(request), options, label, {.details = details}).result);
}

CallDetails details_of_call_to(const Reference& target, std::string_view function) {
  return target.id().is_actor() ? CallDetails{function, CallDetails::Role::kMethod, target.id()}
                                : CallDetails{function};
}

DecodedMessage decode_response(const Message& response) {
  Unwrapper unwrapper(response);
  const Wrappers wrappers = unwrap_response(unwrapper);
  Contents contents = read_in_place_contents(wrappers.in_place, unwrapper.payload, response);
  if (wrappers.autograd) attach_receive_nodes(*wrappers.autograd, contents.tensors);
  return {unwrapper.type, contents.payload, std::move(contents.tensors), response.references};
}

bool response_failed(const Message& response) {
  Unwrapper unwrapper(response);
  unwrap_response(unwrapper);
  return !unwrapper.payload.starts_with(kReturned);
}

}  // namespace tensorway::rpc::detail
