#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include "tensorway/rpc/agent.h"
#include "tensorway/torch/detail/message_forms.h"

namespace torch::autograd {
struct Edge;
}

namespace tensorway::rpc::detail {

class AutogradContext;
using AutogradContextPtr = std::shared_ptr<AutogradContext>;

/// Runs torch code that may call into the front end's language, and throws that language's errors as C++ ones
/// with their text.
using CodeRunner = std::function<void(const Callback<void()>& body)>;

/// Given an edge to a node that stands for a whole model, as DDP's does, returns the leaves whose `.grad` its
/// backward pass may write although the graph does not lead to them. Throws `InvalidArgument` if the model
/// cannot take part.
using LeafFinder = std::function<std::vector<at::Tensor>(const ::torch::autograd::Edge& to_node)>;

/// Sets the autograd context in which this thread's calls are made, until its end. Null means none.
class AutogradScope {
 public:
  explicit AutogradScope(AutogradContextPtr context) : outer_(exchange(std::move(context))) {}
  AutogradScope(const AutogradScope&) = delete;
  AutogradScope& operator=(const AutogradScope&) = delete;
  ~AutogradScope() { exchange(std::move(outer_)); }

  /// Null if there is none, or it has ended.
  static AutogradContextPtr current();
  static AutogradContextPtr exchange(AutogradContextPtr context);

 private:
  AutogradContextPtr outer_;
};

/// One worker's autograd contexts. Any thread may use it.
class Autograd : public std::enable_shared_from_this<Autograd> {
 public:
  using Gradients = std::vector<std::pair<at::Tensor, at::Tensor>>;

  Autograd(Agent borrowed, Timeout limit, CodeRunner runner, LeafFinder finder);

  /// A new context, which lasts until `end`. Its parts on other workers end when they learn of that.
  AutogradContextPtr begin();
  /// Call this, `gradients` and `backward` without the GIL.
  void end(AutogradContext& context);
  static std::int64_t id_of(const AutogradContext& context);

  /// Null if this worker has no part in that context.
  AutogradContextPtr find(std::int64_t id);
  /// As `find`, but throws `InvalidArgument` instead of returning null.
  AutogradContextPtr at(std::int64_t id);

  /// Each leaf of this worker's with its gradient, ready for this thread's current streams.
  static Gradients gradients(AutogradContext& context);

  /// Returns once every worker has its gradients. Throws `InvalidArgument` for a root that cannot be one,
  /// `RemoteError` if a node fails, and as a call does.
  static void backward(const AutogradContextPtr& context, std::span<const at::Tensor> roots,
                       bool retain_graph, InterruptCheck check);

  /// Finds or creates this worker's part of a caller's context. `depth` is the caller's distance, in calls,
  /// from the worker that began the context.
  AutogradContextPtr join(std::int64_t id, std::uint32_t depth);
  /// Takes a context that ends out of the table.
  void forget(const AutogradContext& context);
  /// An id for a context, pass or send node. Ids count up from a random 62-bit start, so workers do not
  /// collide in practice.
  std::uint64_t next_id() { return next_number_++; }

  Agent agent;
  const Timeout timeout;
  const CodeRunner run_code;
  /// May be empty.
  const LeafFinder find_leaves;

 private:
  std::atomic<std::uint64_t> next_number_;
  std::mutex mutex_;
  std::unordered_map<std::int64_t, std::pair<const AutogradContext*, std::weak_ptr<AutogradContext>>>
      contexts_;
};

}  // namespace tensorway::rpc::detail
