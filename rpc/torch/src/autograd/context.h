#pragma once

#include <torch/csrc/autograd/function.h>

#include <map>

#include "tensorway/torch/detail/autograd.h"

namespace tensorway::rpc::detail {

using ::torch::autograd::Edge;
using ::torch::autograd::Node;
using NodePtr = decltype(Edge::function);

/// Makes a node with whichever smart pointer this release of torch uses for nodes.
template <typename Kind, typename Pointer = NodePtr, typename... Args>
Pointer make_node(Args&&... args) {
  if constexpr (std::is_same_v<Pointer, std::shared_ptr<Node>>) {
    return std::make_shared<Kind>(std::forward<Args>(args)...);
  } else {
    return c10::make_intrusive<Kind>(std::forward<Args>(args)...);
  }
}

/// This thread's current stream on the tensor's device. For the CPU, its default stream.
c10::Stream current_stream(const at::Tensor& tensor);

/// Makes stream `to` wait for the work of stream `from`, and tells the allocator that `to` uses the tensor.
/// Does nothing if they are the same.
void pass_to_stream(const at::Tensor& tensor, c10::Stream from, c10::Stream to);

class BackwardPass;

/// One worker's part of an autograd context. Any thread may use it.
///
/// It lives while a function runs in it, or a caller holds a remote reference to it, which comes with the
/// caller's first call. So it ends when the callers' parts end or their workers are lost. Only the reference
/// of a caller at a lower `depth` keeps it alive, so that the references form no cycle.
class AutogradContext {
 public:
  AutogradContext(std::shared_ptr<Autograd> owner, std::int64_t number, std::uint32_t calls_from_root)
      : autograd(std::move(owner)), id(number), depth(calls_from_root) {}
  AutogradContext(const AutogradContext&) = delete;
  AutogradContext& operator=(const AutogradContext&) = delete;
  ~AutogradContext() { autograd->forget(*this); }

  /// Drops the graph and the gradients, even if callbacks still hold the context.
  void end();
  [[nodiscard]] bool ended() const { return ended_; }

  /// A new reference that will keep the part on `callee` alive, unless one is known to have arrived there.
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
  /// Undoes `take_gradient`. Stores `gradient` itself, or adds it if the leaf has got another one meanwhile.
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
  /// Callers may hold the GIL, so no tensor is computed or dropped under this mutex.
  std::mutex graph_mutex_;
  GraphState graph_;
  /// The holder of this mutex may take the GIL, so never wait for it with the GIL.
  std::mutex gradients_mutex_;
  std::unordered_map<const c10::TensorImpl*, Gradient> gradients_;
};

}  // namespace tensorway::rpc::detail
