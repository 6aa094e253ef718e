#pragma once

#include <c10/util/FunctionRef.h>

#include "common/wrapping.h"
#include "tensorway/torch/detail/autograd.h"

// The wrappers of the forward pass. For each tensor that requires a gradient, the sender keeps a send node,
// and the receiver attaches a receive node that names it.

namespace tensorway::rpc::detail {

/// `tensors` are those attached to `message`. Returns whether the request carries a new reference to the
/// callee's part of the context. If so, pass its response to `watch_reference`.
bool wrap_request(AutogradContext& context, WorkerId to, Message& message,
                  std::span<const at::Tensor> tensors);
void watch_reference(const AutogradContextPtr& context, WorkerId to, const Future<Message>& response);

struct JoinedContext {
  AutogradContextPtr context;
  /// False for a call that was made with gradients switched off.
  bool grad_enabled = false;
};

/// `fields` are those of a request's wrapper. `take_reference` removes the request's last reference. These
/// throw `InvalidMessage`.
JoinedContext join_context(Autograd& autograd, std::string_view fields,
                           c10::function_ref<Reference()> take_reference);
void attach_receive_nodes(std::string_view fields, std::span<const at::Tensor> tensors);

void wrap_response(AutogradContext& context, Message& message, std::span<const at::Tensor> tensors,
                   bool grad_enabled);

}  // namespace tensorway::rpc::detail
