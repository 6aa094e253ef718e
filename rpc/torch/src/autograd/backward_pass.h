#pragma once

#include <deque>

#include "autograd/grad_swap.h"
#include "autograd/receive_node.h"

namespace tensorway::rpc::detail {

/// Gradients, or just the news that they will come, for one worker's send nodes.
struct Shipment {
  std::vector<std::uint64_t> numbers;
  std::vector<at::Tensor> gradients;
};

/// A device map is one to one, so gradients travel together only between the same two devices.
struct Route {
  WorkerId to = 0;
  Device here{};
  Device there{};

  auto operator<=>(const Route&) const = default;  // NOLINT(modernize-use-nullptr): it means the implicit 0
};

using Shipments = std::map<Route, Shipment>;

/// One worker's part of one backward pass. Any thread may use it; one at a time runs nodes.
///
/// First all workers count what each node will get, and only then gradients flow. So each node runs once,
/// with all of its gradient, and none waits for a tensor that the roots do not depend on.
class Pass {
 public:
  /// Gradients for some edges, and all that they set going on this worker.
  struct Job {
    std::vector<Edge> edges;
    std::vector<at::Tensor> gradients;
    /// Those that made the gradients, or that they have arrived for.
    std::vector<c10::Stream> streams{};
    /// `last` if the job has nothing more to run.
    std::function<void(Shipments, bool last)> ship;
    Callback<void(const Failure&)> done;
  };

  Pass(std::uint64_t number, bool retain_graph) : number_(number), retain_graph_(retain_graph) {}

  /// Counts a gradient for each of `edges`, and for all behind them. Gives the send nodes that will get one
  /// in turn. Throws `InvalidArgument` if the graph leads into another context.
  Shipments count(const AutogradContext& context, std::span<const Edge> edges);

  /// Runs it on this thread, or leaves it to the one that is running another.
  void run(AutogradContext& context, Job job);

 private:
  struct Waiting {
    NodePtr node;
    std::size_t missing = 0;
    ::torch::autograd::variable_list gradients{};
    /// Of a leaf: a gradient that others got too. This owner makes the leaf copy it, even if it runs last.
    at::Tensor shared{};
  };
  struct RunsLater {
    bool operator()(const Waiting& one, const Waiting& other) const {
      return one.node->sequence_nr() < other.node->sequence_nr();
    }
  };

  void work(AutogradContext& context, Job& job);
  /// `stream` made the gradient, if there is one.
  void feed(const Edge& edge, at::Tensor gradient, std::optional<c10::Stream> stream = {});
  void evaluate(AutogradContext& context, GradFields& fields, Waiting ready, Shipments& shipments);

  const std::uint64_t number_;
  const bool retain_graph_;

  /// Owns the graph's state, until `running_` hands that to one thread.
  std::mutex mutex_;
  std::deque<Job> jobs_;
  bool running_ = false;
  Failure failure_;
  std::unordered_map<const Node*, Waiting> waiting_;
  /// A heap, with the latest node of the forward pass on top.
  std::vector<Waiting> ready_;
  /// The leaves whose `.grad` another leaf's hook may read or write, as DDP's do.
  std::vector<at::Tensor> observed_;
};

}  // namespace tensorway::rpc::detail
