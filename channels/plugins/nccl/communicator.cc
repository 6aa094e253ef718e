#include "communicator.h"

#include <array>
#include <thread>

namespace tensorway::nccl {
namespace {

/// Older versions keep a non-blocking launch in the state of the calling thread, which here may go on to any
/// other.
constexpr int kOldestVersion = NCCL_VERSION(2, 28, 0);

/// By device. NCCL forbids launching on two communicators of one device at once, and a launch lasts until its
/// communicator is no longer in progress.
std::array<std::atomic<const Communicator*>, 256> launchers{};

}  // namespace

void check_version() {
  int version = 0;
  if (ncclGetVersion(&version) != ncclSuccess || version < kOldestVersion)
    throw InvalidArgument("NCCL has version " + std::to_string(version) + ", but 2.28 or later is needed");
}

ncclUniqueId unique_id() {
  ncclUniqueId id{};
  if (const ncclResult_t result = ncclGetUniqueId(&id); result != ncclSuccess)
    throw InvalidArgument(std::string("ncclGetUniqueId failed: ") + ncclGetErrorString(result) +
                          "; check NCCL_SOCKET_IFNAME");
  return id;
}

void Communicator::check(ncclResult_t result, const char* call) const {
  if (result == ncclSuccess || result == ncclInProgress) return;
  throw InvalidArgument(std::string(call) + " failed on " + to_string(device_) + ": " +
                        ncclGetErrorString(result) + ": " + ncclGetLastError(nullptr));
}

void Communicator::join(DeviceDriver& driver, const ncclUniqueId& id) {
  const std::lock_guard lock(mutex_);
  if (aborted_) return;
  driver_ = &driver;
  scratch_ = driver_->allocate(device_, 2, driver_->copy_stream(device_));
  std::byte* bytes = scratch_.bytes().data();
  groups_.push_back({{{bytes, 1}}, {{bytes + 1, 1}}});
  driver_->with_device(device_, [&] {
    cuda::check(cuStreamCreate(&stream_, CU_STREAM_NON_BLOCKING), "cuStreamCreate");
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    // Each costs device memory for every peer, and takes processors from the user's kernels.
    config.maxCTAs = 16;
    check(ncclCommInitRankConfig(&handle_, 2, id, rank_, &config), "ncclCommInitRankConfig");
  });
}

// A group never has both directions: NCCL pairs those up, which only works if the peer groups alike.
void Communicator::transfer(Operation operation, std::vector<channels::Chunk> chunks) {
  // Only an abort can have the lock, and `poll` reports that.
  const std::unique_lock lock(mutex_, std::try_to_lock);
  if (!lock || aborted_) return;
  enqueued_ = false;
  joined_ = true;
  if (operation == Operation::kDrop) {
    std::size_t longest = 0;
    for (const channels::Chunk& chunk : chunks)
      longest = std::max(longest, std::ranges::max(chunk, {}, &iovec::iov_len).iov_len);
    scratch_ = driver_->allocate(device_, longest, driver_->copy_stream(device_));
    for (channels::Chunk& chunk : chunks) {
      for (iovec& piece : chunk) piece.iov_base = scratch_.data;
    }
  }
  for (channels::Chunk& chunk : chunks)
    groups_.push_back(operation == Operation::kSend ? Group{std::move(chunk), {}}
                                                    : Group{{}, std::move(chunk)});
}

bool Communicator::poll() {
  const std::unique_lock lock(mutex_, std::try_to_lock);
  // After an abort the stream goes on without the data, so its event proves nothing.
  if (aborted_) throw Closed("the NCCL communicator was aborted");
  bool over = false;
  if (lock) driver_->with_device(device_, [&] { over = advance(); });
  if (over) scratch_ = {};
  return over;
}

bool Communicator::advance() {
  ncclResult_t state = ncclSuccess;
  check(ncclCommGetAsyncError(handle_, &state), "ncclCommGetAsyncError");
  check(state, "NCCL");
  // The last group's kernel may not be in the stream yet, and no other call is allowed.
  if (state == ncclInProgress) return false;
  end_launch();
  if (!groups_.empty()) {
    // Joining takes no turn: it waits for the peer, which would hold up the device's other communicators.
    const Communicator* nobody = nullptr;
    if (joined_ && !launchers.at(device_.index).compare_exchange_strong(nobody, this)) return false;
    launch(groups_.front());
    groups_.pop_front();
    return false;
  }
  if (!std::exchange(enqueued_, true)) finished_ = driver_->record(device_, {stream_});
  return !finished_ || finished_->done();
}

void Communicator::end_launch() {
  const Communicator* self = this;
  launchers.at(device_.index).compare_exchange_strong(self, nullptr);
}

void Communicator::launch(const Group& group) {
  check(ncclGroupStart(), "ncclGroupStart");
  const Failure refused = attempt(ErrorKind::kInvalidArgument, [&] {
    for (const iovec& piece : group.sends)
      check(ncclSend(piece.iov_base, piece.iov_len, ncclUint8, 1 - rank_, handle_, stream_), "ncclSend");
    for (const iovec& piece : group.receives)
      check(ncclRecv(piece.iov_base, piece.iov_len, ncclUint8, 1 - rank_, handle_, stream_), "ncclRecv");
  });
  // In any case: an open group would swallow this thread's next calls, which may be the user's.
  const ncclResult_t ended = ncclGroupEnd();
  if (refused) refused->raise();
  check(ended, "ncclGroupEnd");
}

// Also the way to end a healthy one: finalizing needs the peer, which may be gone by then.
void Communicator::abort() {
  aborted_ = true;
  const std::lock_guard lock(mutex_);
  // Before the abort, which may wait for a kernel that only another communicator's progress can end.
  end_launch();
  if (stream_ == nullptr) return;
  driver_->with_device(device_, [&] {
    if (handle_ != nullptr) ncclCommAbort(std::exchange(handle_, nullptr));
    while (cuStreamQuery(stream_) == CUDA_ERROR_NOT_READY)
      std::this_thread::sleep_for(std::chrono::microseconds(200));
    cuStreamDestroy(std::exchange(stream_, nullptr));
  });
}

}  // namespace tensorway::nccl
