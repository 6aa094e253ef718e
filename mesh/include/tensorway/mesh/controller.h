#pragma once

#include <functional>
#include <map>
#include <mutex>

#include "tensorway/mesh/batch_message.h"
#include "tensorway/mesh/command.h"
#include "tensorway/mesh/history.h"
#include "tensorway/mesh/router.h"
#include "tensorway/mesh/torch_settings.h"
#include "tensorway/rpc/agent.h"
#include "tensorway/rpc/detail/locking_promise.h"

namespace tensorway::mesh {

class Controller;

/// The native half of a `DeviceMesh`. Two tensors are on the same mesh if they point to the same handle.
struct MeshHandle {
  std::shared_ptr<Controller> controller;
  /// A worker's rank is also its agent's id.
  NDSlice ranks;
  RanksByHost hosts;
  /// The key by which Python finds the `DeviceMesh`.
  std::size_t id = 0;
};

using MeshPtr = std::shared_ptr<const MeshHandle>;

/// A tensor and its views, or a borrow and its views. The controller's mutex guards what is not const.
struct AliasGroup {
  ~AliasGroup();

  const MeshPtr mesh;
  const StreamId stream = 0;
  /// The last command that wrote the memory. A borrow shares this slot with its owner.
  const std::shared_ptr<History::EntryPtr> last_write = detail::make_pooled<History::EntryPtr>();
  detail::List<TensorId> members{};
  std::atomic<bool> dropped = false;

  // How this group is borrowed by others.
  std::size_t shared_borrows = 0;
  bool mutably_borrowed = false;
  // Only if this group is itself a borrow.
  std::shared_ptr<AliasGroup> owner{};
  bool writable = true;
  std::uint64_t borrow_id = 0;
  std::uint64_t use_count = 0;

  /// A scalar member whose value the controller knows without asking the workers, or 0. Under the GIL.
  TensorId known_scalar_id = 0;
  double known_scalar = 0;
};

/// Identifies one tensor on the workers, and frees it there when destroyed. A `mesh.Tensor` carries one.
struct Shard final : c10::BackendMeta {
  ~Shard() override;

  /// Null for a local tensor.
  static Shard* of(const at::Tensor& tensor) {
    return tensor.defined() ? dynamic_cast<Shard*>(tensor.unsafeGetTensorImpl()->get_backend_meta())
                            : nullptr;
  }

  TensorId id = 0;
  std::shared_ptr<AliasGroup> aliases;
  /// Its position in `aliases->members`.
  detail::List<TensorId>::iterator membership;
  /// The command that made it.
  History::EntryPtr producer;
};

using ShardPtr = c10::intrusive_ptr<Shard>;
using Shards = c10::SmallVector<ShardPtr, 2>;

/// A write, or any use, that a borrow forbids.
struct BorrowConflict : std::runtime_error {
  BorrowConflict(std::size_t index, const char* reason) : std::runtime_error(reason), input(index) {}
  std::size_t input;
};

/// What has become of a watched command.
struct FinalStatus {
  /// Null if it has succeeded.
  FaultPtr fault{};
  /// Each `CommandResult::value`, with the ranks that have given it.
  std::map<std::string, std::vector<RankSet>> values{};
};

/// Numbers commands, sends them in batches, and tracks their results. Any thread may use it, and may hold
/// the GIL meanwhile unless a method says otherwise. Only `flush_and_throttle` and `drain` wait for a worker.
class Controller : public std::enable_shared_from_this<Controller> {
 public:
  struct CommandSpec {
    CommandKind kind;
    const MeshPtr& mesh;
    StreamId stream;
    std::uint32_t call_site;
    /// Each has a shard on this stream, or is a local tensor that nothing else will touch.
    std::span<const at::Tensor> inputs;
    const Effects& effects;
    Bytes argument;
    std::uint64_t seed = 0;
    /// For `scatter`: for each input, the ranks that get it. The other ranks get an empty tensor instead.
    std::span<const MeshPtr> receivers{};
  };

  using Warn = std::function<void(const std::string&)>;

  /// `agent` has not started yet. `warn` may be called on any thread, with no lock held.
  static std::shared_ptr<Controller> create(rpc::Agent& agent, Warn warn);

  /// Gives the next `count` ranks to the workers of one host.
  void add_host(std::uint32_t count);
  /// Throws `InvalidArgument` for a rank that no host has.
  MeshHandle make_mesh(NDSlice ranks, std::size_t id);
  /// Not under the GIL. Fails the rank's unanswered and later commands with `reason`, unless it is lost
  /// already.
  void on_rank_lost(std::uint32_t rank, const std::string& reason);

  /// Returns a shard for each output that gets an id. These four throw `BorrowConflict` or `Closed`.
  Shards issue(const CommandSpec& spec);
  /// `send` has the input, and `receive` the output.
  ShardPtr transfer(const CommandSpec& send, const CommandSpec& receive);
  ShardPtr borrow(const Shard& source, StreamId stream, bool mutably, std::uint32_t call_site);
  /// Issues a command without outputs. The future ends once the command has settled.
  Future<const FinalStatus> watch(const CommandSpec& spec);

  /// Frees a tensor and all its views now. Throws `BorrowConflict`.
  void drop(AliasGroup& aliases);
  /// Frees one tensor, whose `Shard` is being destroyed.
  void release(const Shard& shard);

  /// Whether the caller should `flush_and_throttle` before it goes on.
  [[nodiscard]] bool needs_flush() const { return needs_flush_; }
  /// Not under the GIL. Sends what is due, and waits while too many commands or uploads are unsettled.
  void flush_and_throttle(InterruptCheck check);
  /// Not under the GIL. Returns whether every command has settled in time.
  bool drain(Timeout timeout, InterruptCheck check);
  /// Not under the GIL. Sends all unsent batches.
  void flush();

  /// Makes later commands throw `Closed`. Returns the earliest fault that any worker has reported.
  FaultPtr close();

  /// What the workers have now. Under the GIL.
  TorchSettings torch_settings = current_torch_settings();

 private:
  /// A batch's commands for one mesh.
  struct Part {
    MeshPtr mesh;
    std::vector<History::EntryPtr> entries{};
  };
  /// A local tensor that travels with a batch.
  struct Constant {
    at::Tensor tensor;
    MeshPtr receivers;
  };
  struct Batch {
    std::shared_ptr<WireWriter> commands = std::make_shared<WireWriter>();
    /// The size of `commands` at which the batch should be sent.
    std::size_t full_bytes = 0;
    std::vector<Constant> constants;
    std::vector<Part> parts;
    /// The index of the part that the latest command is in.
    std::size_t selected = 0;
    std::size_t upload_bytes = 0;
  };
  struct Watcher {
    rpc::detail::LockingPromise<const FinalStatus> promise;
    FinalStatus outcome{};
  };
  /// What is left to do once `mutex_` is released.
  struct Deferred;
  /// Holds `mutex_`. On release, starts the timer that flushes what was appended.
  class BatchLock;

  // Under the mutex.
  /// Makes the stream's next commands apply to `mesh`.
  Part& select(StreamId stream, const MeshPtr& mesh);
  History::EntryPtr append(const CommandSpec& spec, Shards& outputs);
  /// For a command that cannot fail, and so needs no entry in the history.
  void append_untracked(const AliasGroup& aliases, StreamId stream, const Command& command);
  ShardPtr add_shard(std::shared_ptr<AliasGroup> aliases, History::EntryPtr producer);
  /// Counts a use of a borrow, since its owner will wait for the last one. Does nothing for other tensors.
  void record_borrow_use(AliasGroup& aliases);
  void record_borrow_uses(const CommandSpec& spec);
  void end_borrow(AliasGroup& borrowed);

  void record_reports(const Answer& answer, RankMask fresh);
  void record_fault(History::Entry& entry, std::uint32_t rank, const std::string& text, bool lost);
  /// Applies the router's losses and completions to the history.
  void apply(Router::Actions& actions, Deferred& deferred);

  // Not under the mutex.
  Controller(rpc::Agent agent, Warn warn) : agent_(std::move(agent)), warn_(std::move(warn)) {}
  /// Calls `change(actions)` under the mutex, and carries out what the router has asked for.
  template <typename Change>
  void update_router(Change change);
  void on_answer(const Answer& answer);
  void on_response(BatchId batch, RankSet targets, const Future<rpc::Message>& response);
  bool wait_until_at_most(std::size_t unsettled, Timeout timeout, InterruptCheck check);

  rpc::Agent agent_;
  const Warn warn_;
  std::atomic<bool> needs_flush_ = false;

  /// Its holder must not take another lock, nor destroy a `Shard` or an `AliasGroup`.
  std::mutex mutex_;
  History history_;
  Router router_;
  TensorId last_id_ = 0;
  /// The size of the local tensors and arguments in all unanswered batches.
  std::size_t upload_bytes_ = 0;
  std::map<StreamId, std::shared_ptr<Batch>> unsent_;
  /// Kept until all their ranks have answered, since a relay may fail.
  std::map<BatchId, std::shared_ptr<Batch>> unanswered_;
  bool timer_set_ = false;
  bool closed_ = false;
  FaultPtr first_fault_;
  /// Why each lost rank is lost.
  std::map<std::uint32_t, std::string> lost_;
  /// By command number.
  std::map<std::uint64_t, Watcher> watchers_;
  /// One for each thread that waits for the next answer.
  std::vector<rpc::detail::LockingPromise<void>> waiters_;
};

}  // namespace tensorway::mesh
