#pragma once

#include <compare>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "tensorway/future.h"

namespace tensorway::rpc {

namespace detail {
struct ReferenceHandle;
class ReferenceManager;
}  // namespace detail

class Agent;
struct WorkerInfo;
using WorkerId = std::uint32_t;

/// Names one value in the whole group, across restarts too.
struct ReferenceId {
  WorkerId creator = 0;
  /// Drawn at random by the creator's agent, except for the lowest bit, which marks an actor.
  std::uint32_t incarnation = 0;
  std::uint64_t number = 0;

  [[nodiscard]] bool is_actor() const { return (incarnation & 1U) != 0; }

  auto operator<=>(const ReferenceId&) const = default;  // NOLINT(modernize-use-nullptr): the implicit 0
};

/// Base of whatever a `Reference` refers to.
class Value {
 public:
  virtual ~Value() = default;
  /// Whether it only stands for an exception. It is called under the progress lock.
  [[nodiscard]] virtual bool is_error() const { return false; }
};

using SharedValue = std::shared_ptr<Value>;

/// Keeps a value alive on its owner, from any worker. It travels in `Message::references`. Copies are cheap,
/// and any thread may use them.
///
/// A handler or a call's result gets a reference only once it is settled: confirmed by the owner, or lost.
/// It is lost for good when its worker and the owner give each other up. It may also arrive lost, if the
/// owner gave up its sender while it was on its way.
class Reference {
 public:
  [[nodiscard]] const ReferenceId& id() const;
  /// A number for this worker's use of the value, as PyTorch's fork id. Zero on the owner.
  [[nodiscard]] std::uint64_t fork() const;
  [[nodiscard]] const WorkerInfo& owner() const;
  [[nodiscard]] bool is_owner() const;
  /// Whether the owner is known to keep the value for this worker.
  [[nodiscard]] bool confirmed() const;
  /// The reason, if the reference is lost.
  [[nodiscard]] Failure failure() const;
  /// A borrowed handle to the agent that the reference belongs to.
  [[nodiscard]] Agent& agent() const;

  /// Only on the owner. It fails if the reference is lost, or the message that created it has been dropped
  /// and nothing was set.
  [[nodiscard]] Future<SharedValue> value() const;
  /// Only on the owner, for a reference from `Agent::reserve`. The first call of either method decides.
  void set_value(std::shared_ptr<Value> value) const;
  void set_failure(const Error& error) const;

 private:
  friend class detail::ReferenceManager;
  explicit Reference(std::shared_ptr<detail::ReferenceHandle> handle) : handle_(std::move(handle)) {}

  std::shared_ptr<detail::ReferenceHandle> handle_;
};

/// The objects that are garbage, or would be but for an agent's values. Node `i` is value `i`, and other
/// objects come after those.
struct HeapGraph {
  using Node = std::uint32_t;

  /// The first keeps the second alive.
  std::vector<std::pair<Node, Node>> edges;
  /// One entry for each copy of a `Reference` that only its node can reach.
  std::vector<std::pair<Node, Reference>> references;
  /// Keeps those copies of `Reference` alive while they are counted.
  std::shared_ptr<void> pins;
};

/// How `Agent::collect_cycles` sees into values. Both run on the agent's threads.
struct Tracer {
  /// Frees the garbage that the language can find by itself, once values have been dropped.
  std::function<void()> tidy;
  /// Builds the graph of all `values`, as of one moment.
  std::function<HeapGraph(std::span<const std::shared_ptr<Value>> values)> trace;
};

}  // namespace tensorway::rpc
