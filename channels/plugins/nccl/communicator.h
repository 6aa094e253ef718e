#pragma once

#include <nccl.h>

#include <atomic>
#include <deque>
#include <mutex>

#include "common/chunks.h"
#include "common/cuda_check.h"

namespace tensorway::nccl {

/// Throws `InvalidArgument` if the library is too old.
void check_version();
/// Blocks.
ncclUniqueId unique_id();

/// A non-blocking NCCL communicator between one device here and one at the peer, with a stream of its own. It
/// does one job at a time. Never used under the progress lock; `abort` may come from another thread.
class Communicator {
 public:
  /// `kDrop` receives chunks of the given sizes into scratch memory.
  enum class Operation { kSend, kReceive, kDrop };

  Communicator(Device device, bool leads) : device_(device), rank_(leads ? 0 : 1) {}

  /// These start a job. Joining ends with a byte each way, since NCCL connects at first use and by direction.
  void join(DeviceDriver& driver, const ncclUniqueId& id);
  void transfer(Operation operation, std::vector<channels::Chunk> chunks);
  /// Advances the job without blocking, and says whether the device has finished it. Once this has thrown,
  /// the job's memory stays in use until `abort` has returned.
  bool poll();

  /// Blocks until the device has let go of everything. Repeatable.
  void abort();

 private:
  /// What one call to NCCL launches.
  struct Group {
    channels::Chunk sends;
    channels::Chunk receives;
  };

  void check(ncclResult_t result, const char* call) const;
  bool advance();
  void launch(const Group& group);
  void end_launch();

  const Device device_;
  const int rank_;

  std::mutex mutex_;
  std::atomic<bool> aborted_ = false;
  DeviceDriver* driver_ = nullptr;
  ncclComm_t handle_ = nullptr;
  CUstream stream_ = nullptr;
  /// What joining exchanges, or what a `kDrop` fills. Kept until the job is over.
  Buffer scratch_;
  bool joined_ = false;
  std::deque<Group> groups_;
  /// Whether all of the job is in the stream. If so, `finished_` is the event behind it.
  bool enqueued_ = false;
  std::shared_ptr<Event> finished_;
};

}  // namespace tensorway::nccl
