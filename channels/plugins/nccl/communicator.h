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
  Communicator(DeviceDriver& driver, Device device, bool leads)
      : driver_(driver), device_(device), rank_(leads ? 0 : 1) {}

  /// These start a job. Joining ends with a byte each way, since NCCL connects at first use and by direction.
  void join(const ncclUniqueId& id);
  void transfer(Ranges ranges, bool sending);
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

  DeviceDriver& driver_;
  const Device device_;
  const int rank_;

  std::mutex mutex_;
  std::atomic<bool> aborted_ = false;
  ncclComm_t handle_ = nullptr;
  CUstream stream_ = nullptr;
  Buffer greeting_;
  bool greeted_ = false;
  std::deque<Group> groups_;
  /// Whether all of the job is in the stream, and then its end there.
  bool enqueued_ = false;
  std::shared_ptr<Event> finished_;
};

}  // namespace tensorway::nccl
