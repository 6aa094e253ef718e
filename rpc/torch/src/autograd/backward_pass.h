#pragma once

#include <deque>

#include "autograd/grad_swap.h"
#include "autograd/receive_node.h"

namespace tensorway::rpc::detail {

/// The numbers of some of one worker's send nodes, with a gradient for each. In the counting round there are
/// no gradients.
struct GradientBatch {
  std::vector<std::uint64_t> numbers;
  std::vector<at::Tensor> gradients;
};

/// Where a batch goes. A device map is 1-to-1, so only gradients between the same two devices travel
/// together.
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
  /// Gradients for some edges. The job runs every node on this worker that becomes ready through them.
  struct Job {
    std::vector<Edge> edges;
    std::vector<at::Tensor> gradients;
    /// For each gradient, the stream that made it or that it arrived on.
    std::vector<c10::Stream> streams{};
    /// Sends gradients to other workers. `last` is set if the job has nothing more to run.
    std::function<void(GradientBatches, bool last)> send_batches;
    Callback<void(const Failure&)> done;
  };

  BackwardPass(std::uint64_t number, bool retain_graph) : number_(number), retain_graph_(retain_graph) {}

  /// Counts a gradient for each of `edges`, and for all behind them. Gives the send nodes that will get one
  /// in turn. Throws `InvalidArgument` if the graph leads into another context.
  GradientBatches count(const AutogradContext& context, std::span<const Edge> edges);

  /// Runs the job on this thread, or queues it for the thread that is running another job.
  void run(AutogradContext& context, Job job);

 private:
  struct PendingNode {
    NodePtr node;
    std::size_t missing = 0;
    ::torch::autograd::variable_list gradients{};
    /// For a leaf: a gradient that other nodes got too. This extra owner makes the leaf copy it, even if the
    /// leaf runs last.
    at::Tensor shared{};
  };
  struct RunsLater {
    bool operator()(const PendingNode& one, const PendingNode& other) const {
      return one.node->sequence_nr() < other.node->sequence_nr();
    }
  };

  void run_job(AutogradContext& context, Job& job);
  /// Adds a gradient to the input of a node, and marks the node ready if that was its last. `stream` made the
  /// gradient; by default the current one did.
  void add_gradient(const Edge& edge, at::Tensor gradient, std::optional<c10::Stream> stream = {});
  void evaluate(AutogradContext& context, GradSwap& fields, PendingNode ready, GradientBatches& batches);

  const std::uint64_t number_;
  const bool retain_graph_;

  /// Owns the members below. While `running_` is set, only the running thread uses those after it.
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
