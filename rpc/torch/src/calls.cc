#include "tensorway/torch/detail/calls.h"

#include "autograd/forward.h"
#include "profiling.h"
#include "tensorway/torch/tensors.h"

namespace tensorway::rpc::detail {
namespace {

/// Takes the wrappers off, and gives the fields of autograd's, if there is one.
std::optional<std::string_view> unwrap_response(Layers& layers) {
  std::optional<std::string_view> autograd;
  if (layers.type == MessageType::RUN_WITH_PROFILING_RESP) layers.unwrap();
  if (layers.type == MessageType::FORWARD_AUTOGRAD_RESP) autograd = layers.unwrap();
  if (layers.type == MessageType::SCRIPT_RREF_FETCH_RET || layers.type == MessageType::PYTHON_RREF_FETCH_RET)
    layers.unwrap();
  return autograd;
}

}  // namespace

Operation<Message> call(Agent& agent, WorkerId to, Parcel request, const SendOptions& options, Label label,
                        const Delivery& delivery) {
  Message message{.type = request.type,
                  .payload = std::move(request.payload),
                  .references = std::move(request.references)};
  attach_tensors(message, request.tensors);
  const AutogradContextPtr context =
      request.type == MessageType::BACKWARD_AUTOGRAD_REQ ? nullptr : AutogradScope::current();
  const bool shares = context && wrap_request(*context, to, message, request.tensors);
  const std::shared_ptr<ProfiledCall> profiled =
      profiling() ? ProfiledCall::begin(message, label(), agent.self(), agent.worker(to)) : nullptr;

  Operation<Message> operation = agent.call(to, std::move(message), options, delivery);
  if (shares) follow_share(context, to, operation.result);
  if (profiled) operation.result = profiled->follow(operation.result);
  return operation;
}

RRef remote(Agent& agent, WorkerId to, Parcel request, const SendOptions& options, Label label) {
  const bool python = request.type == MessageType::PYTHON_CALL;
  request.type = python ? MessageType::PYTHON_REMOTE_CALL : MessageType::SCRIPT_REMOTE_CALL;
  Reference target = request.references.emplace_back(agent.reserve(to));
  return RRefAccess::make(std::move(target), call(agent, to, std::move(request), options, label).result);
}

Opened open_response(const Message& response) {
  Layers layers(response);
  const std::optional<std::string_view> autograd = unwrap_response(layers);
  Contents contents = read_contents(layers.payload, response.tensors);
  if (autograd) attach_receive_nodes(*autograd, contents.tensors);
  return {layers.type, contents.payload, std::move(contents.tensors), response.references};
}

bool response_failed(const Message& response) {
  Layers layers(response);
  unwrap_response(layers);
  return !layers.payload.starts_with(kReturned);
}

}  // namespace tensorway::rpc::detail
