#pragma once

#include "autograd/context.h"

namespace tensorway::rpc::detail {

/// The `grad_fn` of a tensor that has come from another worker. A `BackwardPass` sends its gradient back.
class ReceiveNode final : public Node {
 public:
  /// The highest sequence number, as leaves have, lets a gradient leave as soon as it is complete.
  ReceiveNode(std::int64_t in_context, WorkerId from, std::uint64_t send_node, Device on)
      : Node(UINT64_MAX), context(in_context), sender(from), number(send_node), source(on) {}

  [[nodiscard]] std::string name() const override { return "ReceiveBackward"; }

  const std::int64_t context;
  const WorkerId sender;
  const std::uint64_t number;
  /// Where the tensor was on its sender.
  const Device source;

 private:
  ::torch::autograd::variable_list apply(::torch::autograd::variable_list&& /*gradients*/) override {
    TORCH_CHECK(false,
                "this graph leads to another worker: use tensorway.autograd.backward, inside the context of "
                "the forward pass, or detach the tensor that was received");
  }
};

}  // namespace tensorway::rpc::detail
