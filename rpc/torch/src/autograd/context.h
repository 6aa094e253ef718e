#pragma once

#include <torch/csrc/autograd/function.h>

#include <map>

#include "tensorway/torch/detail/autograd.h"

namespace tensorway::rpc::detail {

using ::torch::autograd::Edge;
using ::torch::autograd::Node;
using NodePtr = decltype(Edge::function);

/// Later releases of torch count a node's references inside it.
template <typename Kind, typename Pointer = NodePtr, typename... Args>
Pointer make_node(Args&&... args) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<Node>>) {
    return std::make_shared<Kind>(std::forward<Args>(args)...);
  } else {
    return c10::make_intrusive<Kind>(std::forward<Args>(args)...);
  }
}

/// That of a tensor's device, on this thread; the CPU has one.
c10::Stream current_stream(const at::Tensor& tensor);

/// Lets `to` go on with a tensor that `from` has worked on. Does nothing if they are the same.
void pass_to_stream(const at::Tensor& tensor, c10::Stream from, c10::Stream to);

class BackwardPass;

/// One worker's part of an autograd context. Any thread may use it.
///
/// It lasts while a function runs in it, or a caller holds a share of it: a remote reference that comes with
/// the first call. So it ends when the callers' parts end or their workers are lost. Only the share of a
/// caller at a lower depth counts, which keeps shares from forming a cycle.
class AutogradContext {
 public:
  AutogradContext(std::shared_ptr<Autograd> owner, std::int64_t number, std::uint32_t calls_from_root)
      : autograd(std::move(owner)), id(number), depth(calls_from_root) {}
  AutogradContext(const AutogradContext&) = delete;
  AutogradContext& operator=(const AutogradContext&) = delete;
  ~AutogradContext() { autograd->forget(*this); }

  /// Drops all that it has, although callbacks may still hold it.
  void end();
  [[nodiscard]] bool ended() const { return ended_; }

  /// A new share to send, unless `callee` is known to have one.
  std::optional<Reference> new_reference_for(WorkerId callee);
  void on_reference_arrived(WorkerId callee);

  /// The send node of a tensor is just its edge, under a number that its receive node knows.
  void add_sent(std::uint64_t number, Edge edge);
  /// Throws `InvalidArgument`.
  Edge sent(std::uint64_t number);

  std::shared_ptr<BackwardPass> pass(std::uint64_t number, bool retain_graph);
  void forget_pass(std::uint64_t number);

  /// On this thread's current streams. Keeps `gradient` itself if that has no other owner.
  void accumulate(const at::Tensor& leaf, const at::Tensor& gradient);
  /// Removes a leaf's gradient, if it has one, and makes it ready for `stream` or else the current one.
  at::Tensor take_gradient(const at::Tensor& leaf, std::optional<c10::Stream> stream);
  /// Undoes that. It keeps `gradient` itself, unless the leaf has got another one meanwhile.
  void put_gradient(const at::Tensor& leaf, const at::Tensor& gradient);
  Autograd::Gradients gradients();

  const std::shared_ptr<Autograd> autograd;
  const std::int64_t id;
  const std::uint32_t depth;

 private:
  struct CalleeReferences {
    std::vector<Reference> sent;
    bool arrived = false;
  };
  struct GraphState {
    std::map<WorkerId, CalleeReferences> references;
    std::unordered_map<std::uint64_t, Edge> sent;
    std::map<std::uint64_t, std::shared_ptr<BackwardPass>> passes;
  };
  struct Gradient {
    at::Tensor leaf;
    at::Tensor sum;
    c10::Stream stream;
  };

  std::atomic<bool> ended_ = false;
  /// Callers may hold the GIL, so no tensor is computed or dropped under it.
  std::mutex graph_mutex_;
  GraphState graph_;
  /// Its holder may take the GIL.
  std::mutex gradients_mutex_;
  std::unordered_map<const c10::TensorImpl*, Gradient> gradients_;
};

}  // namespace tensorway::rpc::detail
