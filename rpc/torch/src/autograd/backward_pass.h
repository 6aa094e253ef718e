#pragma once

#include <deque>

#include "autograd/grad_swap.h"
#include "autograd/receive_node.h"

namespace tensorway::rpc::detail {

/// Gradients, or just the news that they will come, for one worker's send nodes.
struct GradientBatch {
  std::vector<std::uint64_t> numbers;
  std::vector<at::Tensor> gradients;
};

/// A device map is one to one, so gradients travel together only between the same two devices.
struct GradientRoute {
  WorkerId to = 0;
  Device local_device{};
  Device remote_device{};

  auto operator<=>(const GradientRoute&) const =
      default;  // NOLINT(modernize-use-nullptr): it means the implicit 0
};

using GradientBatches = std::map<GradientRoute, GradientBatch>;

/// One worker's part of one backward pass. Any thread may use it; one at a time runs nodes.
///
/// First all workers count what each node will get, and only then gradients flow. So each node runs once,
/// with all of its gradient, and none waits for a tensor that the roots do not depend on.
class BackwardPass {
 public:
  /// Gradients for some edges, and all that they set going on this worker.
  struct Job {
    std::vector<Edge> edges;
    std::vector<at::Tensor> gradients;
    /// Those that made the gradients, or that they have arrived for.
    std::vector<c10::Stream> streams{};
    /// `last` if the job has nothing more to run.
    std::function<void(GradientBatches, bool last)> send_batches;
    Callback<void(const Failure&)> done;
  };

  BackwardPass(std::uint64_t number, bool retain_graph) : number_(number), retain_graph_(retain_graph) {}

  /// Counts a gradient for each of `edges`, and for all behind them. Gives the send nodes that will get one
  /// in turn. Throws `InvalidArgument` if the graph leads into another context.
  GradientBatches count(const AutogradContext& context, std::span<const Edge> edges);

  /// Runs it on this thread, or leaves it to the one that is running another.
  void run(AutogradContext& context, Job job);

 private:
  struct PendingNode {
    NodePtr node;
    std::size_t missing = 0;
    ::torch::autograd::variable_list gradients{};
    /// Of a leaf: a gradient that others got too. This owner makes the leaf copy it, even if it runs last.
    at::Tensor shared{};
  };
  struct RunsLater {
    bool operator()(const PendingNode& one, const PendingNode& other) const {
      return one.node->sequence_nr() < other.node->sequence_nr();
    }
  };

  void run_job(AutogradContext& context, Job& job);
  /// `stream` made the gradient, if there is one.
  void add_gradient(const Edge& edge, at::Tensor gradient, std::optional<c10::Stream> stream = {});
  void evaluate(AutogradContext& context, GradSwap& fields, PendingNode ready, GradientBatches& batches);

  const std::uint64_t number_;
  const bool retain_graph_;

  /// Owns the graph's state, until `running_` hands that to one thread.
  std::mutex mutex_;
  std::deque<Job> jobs_;
  bool running_ = false;
  Failure failure_;
  std::unordered_map<const Node*, PendingNode> pending_;
  /// A heap, with the latest node of the forward pass on top.
  std::vector<PendingNode> ready_;
  /// The leaves whose `.grad` another leaf's hook may read or write, as DDP's do.
  std::vector<at::Tensor> hooked_leaves_;
};

}  // namespace tensorway::rpc::detail
