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

/// The ranks of a mesh, whose workers have them as their ids. Tensors are on the same mesh if they have the
/// same object.
struct MeshHandle {
  std::shared_ptr<Controller> controller;
  NDSlice ranks;
  /// For the front end.
  std::size_t id = 0;
};

using MeshPtr = std::shared_ptr<const MeshHandle>;

/// A tensor and its views, or a borrow and its views. Owned by the controller's mutex, but for the constants.
struct AliasGroup {
  ~AliasGroup();

  const MeshPtr mesh;
  const StreamId stream = 0;
  /// The last command to write the memory, which borrows share.
  const std::shared_ptr<History::EntryPtr> last_write = detail::make_pooled<History::EntryPtr>();
  detail::List<TensorId> members{};
  std::atomic<bool> dropped = false;

  std::size_t shared_borrows = 0;
  bool mutably_borrowed = false;
  // Of a borrow.
  std::shared_ptr<AliasGroup> owner{};
  bool writable = true;
  std::uint64_t borrow_id = 0;
  std::uint64_t use_count = 0;

  /// The front end's: a member whose one value it knows without asking the workers, or 0.
  TensorId known_scalar_id = 0;
  double known_scalar = 0;
};

/// One tensor on the workers, which drop it when this ends. A torch tensor on the controller carries it.
struct Shard final : c10::BackendMeta {
  ~Shard() override;

  /// Null for a local tensor.
  static Shard* of(const at::Tensor& tensor) {
    return tensor.defined() ? dynamic_cast<Shard*>(tensor.unsafeGetTensorImpl()->get_backend_meta())
                            : nullptr;
  }

  TensorId id = 0;
  std::shared_ptr<AliasGroup> aliases;
  detail::List<TensorId>::iterator membership;
  History::EntryPtr producer;
};

using ShardPtr = c10::intrusive_ptr<Shard>;
using Shards = c10::SmallVector<ShardPtr, 2>;

/// A write, or any use, that a borrow forbids.
struct BorrowConflict : std::runtime_error {
  BorrowConflict(std::size_t index, const char* reason) : std::runtime_error(reason), input(index) {}
  std::size_t input;
};

/// Numbers commands, sends them in batches, and follows what becomes of them. Any thread may use it, and hold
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
    /// If not empty, the ranks that are sent each input, which is local. The others get an empty tensor.
    std::span<const NDSlice> receivers{};
  };

  explicit Controller(rpc::Agent agent) : agent_(std::move(agent)) {}

  /// These give a shard for each output that is not ignored, and throw `BorrowConflict` or `Closed`.
  Shards issue(const CommandSpec& spec);
  /// `send` has the input, and `receive` the output.
  ShardPtr transfer(const CommandSpec& send, const CommandSpec& receive);
  ShardPtr borrow(const Shard& source, StreamId stream, bool mutably, std::uint32_t call_site);
  /// The future gives the command's fault, or null, once that is final.
  Future<const FaultPtr> watch(const CommandSpec& spec);

  /// Frees the family at once. Throws `BorrowConflict`.
  void drop(AliasGroup& aliases);
  void release(const Shard& shard);

  /// Whether the caller should `flush_and_throttle` before it goes on.
  [[nodiscard]] bool needs_flush() const { return needs_flush_; }
  /// Not under the GIL. Sends what is due, and waits while too many commands or uploads are unsettled.
  void flush_and_throttle(InterruptCheck check);
  /// Not under the GIL. Gives whether every command has settled in time.
  bool drain(Timeout timeout, InterruptCheck check);
  /// Not under the GIL.
  void flush();

  /// Later orders throw `Closed`. Gives the earliest fault that any worker has reported.
  FaultPtr close();

  /// The front end's: the one that the workers have.
  c10::ScalarType default_dtype = c10::get_default_dtype_as_scalartype();

 private:
  /// A batch's commands for one place.
  struct Part {
    MeshPtr mesh;
    std::vector<History::EntryPtr> entries{};
    std::int64_t unanswered = 0;
  };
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
  /// Holds the mutex, and afterwards sees to it that new commands leave soon.
  class BatchLock;

  // Under the mutex.
  Part& select(StreamId stream, const MeshPtr& mesh);
  History::EntryPtr append(const CommandSpec& spec, Shards& outputs);
  void append_untracked(const AliasGroup& aliases, StreamId stream, const Command& command);
  ShardPtr add_shard(std::shared_ptr<AliasGroup> aliases, History::EntryPtr producer);
  /// Of borrows, whose lenders wait for the last.
  void record_borrow_use(AliasGroup& aliases);
  void record_borrow_uses(const CommandSpec& spec);
  void end_borrow(AliasGroup& borrowed);

  void send(StreamId stream, const std::shared_ptr<Batch>& batch);
  void on_answer(Batch& batch, rpc::WorkerId rank, const Future<rpc::Message>& answer);
  bool wait_until_at_most(std::size_t unsettled, Timeout timeout, InterruptCheck check);

  rpc::Agent agent_;
  /// Keeps each stream's batches in order. Its holder may need the GIL.
  std::mutex send_mutex_;
  std::atomic<bool> needs_flush_ = false;

  /// Its holder neither takes another lock nor drops a shard or a family.
  std::mutex mutex_;
  History history_;
  TensorId last_id_ = 0;
  /// Of the constants of all batches that are not answered.
  std::size_t upload_bytes_ = 0;
  std::map<StreamId, std::shared_ptr<Batch>> unsent_;
  bool timer_set_ = false;
  bool closed_ = false;
  FaultPtr first_fault_;
  std::map<rpc::WorkerId, std::string> lost_;
  std::map<std::uint64_t, rpc::detail::LockingPromise<const FaultPtr>> watchers_;
  /// Of threads that wait for the next answer.
  std::vector<rpc::detail::LockingPromise<void>> waiters_;
};

}  // namespace tensorway::mesh
