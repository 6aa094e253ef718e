#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

#include "tensorway/rpc/agent.h"
#include "tensorway/torch/detail/parcel.h"

namespace torch::autograd {
struct Edge;
}

namespace tensorway::rpc::detail {

class AutogradContext;
using AutogradContextPtr = std::shared_ptr<AutogradContext>;

/// Runs torch code that may call into the front end's language, and throws that language's errors as C++ ones
/// with their text.
using CodeRunner = std::function<void(const Callback<void()>& body)>;

/// For a node of the front end's that stands for a whole model: the leaves whose `.grad` its backward pass
/// may write although the graph does not lead to them. Throws `InvalidArgument` if the model cannot take
/// part.
using LeafFinder = std::function<std::vector<at::Tensor>(const ::torch::autograd::Edge& to_node)>;

/// Makes a context, or none, that of this thread's calls.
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

  /// A new context, which lasts until `end`; on other workers, until they have heard of that.
  AutogradContextPtr begin();
  /// Not under the GIL, and neither are `gradients` and `backward`.
  void end(AutogradContext& context);
  static std::int64_t id_of(const AutogradContext& context);

  /// Null if this worker has no part in it.
  AutogradContextPtr find(std::int64_t id);
  /// Throws `InvalidArgument` instead.
  AutogradContextPtr at(std::int64_t id);

  /// Each leaf of this worker's with its gradient, ready for this thread's current streams.
  static Gradients gradients(AutogradContext& context);

  /// Returns once every worker has its gradients. Throws `InvalidArgument` for a root that cannot be one,
  /// `RemoteError` if a node fails, and as a call does.
  static void backward(const AutogradContextPtr& context, std::span<const at::Tensor> roots,
                       bool retain_graph, InterruptCheck check);

  /// The context of a request from a worker whose own is at `depth`.
  AutogradContextPtr join(std::int64_t id, std::uint32_t depth);
  /// Takes a context that ends out of the table.
  void forget(const AutogradContext& context);
  /// A number that no other worker or incarnation draws, by all odds.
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
