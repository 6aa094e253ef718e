#pragma once

#include <list>
#include <map>
#include <mutex>

#include "tensorway/mesh/command.h"
#include "tensorway/mesh/history.h"
#include "tensorway/rpc/agent.h"
#include "tensorway/rpc/detail/locking_promise.h"

namespace tensorway::mesh {

class Controller;

/// The native half of a `DeviceMesh`. Two tensors are on the same mesh if they point to the same handle.
struct MeshHandle {
  std::shared_ptr<Controller> controller;
  /// A worker's rank is also its agent's id.
  NDSlice ranks;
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
    std::span<const NDSlice> receivers{};
  };

  explicit Controller(rpc::Agent agent) : agent_(std::move(agent)) {}

  /// Returns a shard for each output that gets an id. These four throw `BorrowConflict` or `Closed`.
  Shards issue(const CommandSpec& spec);
  /// `send` has the input, and `receive` the output.
  ShardPtr transfer(const CommandSpec& send, const CommandSpec& receive);
  ShardPtr borrow(const Shard& source, StreamId stream, bool mutably, std::uint32_t call_site);
  /// Issues a command without outputs. The future gives its fault, or null, once it has settled.
  Future<const FaultPtr> watch(const CommandSpec& spec);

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

  /// The default dtype that the workers have now. Under the GIL.
  c10::ScalarType default_dtype = c10::get_default_dtype_as_scalartype();

 private:
  /// A batch's commands for one mesh.
  struct Part {
    MeshPtr mesh;
    std::vector<History::EntryPtr> entries{};
    std::int64_t unanswered = 0;
  };
  /// A local tensor that travels with a batch.
  struct Constant {
    at::Tensor tensor;
    NDSlice receivers;
  };
  struct Batch {
    WireWriter bytes;
    std::vector<Constant> constants;
    std::list<Part> parts;
    Part* selected = nullptr;
    std::size_t upload_bytes = 0;
    std::size_t unanswered = 0;
  };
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

  void send_batch(StreamId stream, const std::shared_ptr<Batch>& batch);
  void on_answer(Batch& batch, rpc::WorkerId rank, const Future<rpc::Message>& answer);
  bool wait_until_at_most(std::size_t unsettled, Timeout timeout, InterruptCheck check);

  rpc::Agent agent_;
  /// Keeps each stream's batches in order. Its holder may need the GIL.
  std::mutex send_mutex_;
  std::atomic<bool> needs_flush_ = false;

  /// Its holder must not take another lock, nor destroy a `Shard` or an `AliasGroup`.
  std::mutex mutex_;
  History history_;
  TensorId last_id_ = 0;
  /// The size of the local tensors in all unanswered batches.
  std::size_t upload_bytes_ = 0;
  std::map<StreamId, std::shared_ptr<Batch>> unsent_;
  bool timer_set_ = false;
  bool closed_ = false;
  FaultPtr first_fault_;
  std::map<rpc::WorkerId, std::string> lost_;
  /// By command number.
  std::map<std::uint64_t, rpc::detail::LockingPromise<const FaultPtr>> watchers_;
  /// One for each thread that waits for the next answer.
  std::vector<rpc::detail::LockingPromise<void>> waiters_;
};

}  // namespace tensorway::mesh
