#pragma once

#include <array>
#include <atomic>
#include <mutex>
#include <vector>

#include "common/cuda_check.h"
#include "tensorway/device.h"

namespace tensorway::cuda {

/// One device's primary context, which it creates at first use, with its streams and events. Never destroyed;
/// any thread may use it.
class Gpu {
 public:
  /// Makes the context the thread's current one for a while. Pushing and popping, unlike setting a device and
  /// setting the old one back, creates no context on device 0.
  ///
  /// It also tells the driver that our calls are no part of a graph that another thread is capturing, or a
  /// mere query would fail and spoil that capture.
  class Scope {
   public:
    explicit Scope(Gpu& gpu) {
      check(cuCtxPushCurrent(gpu.context()), "cuCtxPushCurrent");
      cuThreadExchangeStreamCaptureMode(&mode_);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      cuThreadExchangeStreamCaptureMode(&mode_);
      CUcontext ours = nullptr;
      cuCtxPopCurrent(&ours);
    }

   private:
    CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
  };

  enum class Use { kPool, kCopies };

  explicit Gpu(int ordinal) : device{DeviceType::kCuda, static_cast<std::uint8_t>(ordinal)} {
    check(cuDeviceGet(&handle_, ordinal), "cuDeviceGet");
  }

  CUcontext context() {
    if (CUcontext known = context_.load(std::memory_order_acquire)) return known;
    const std::lock_guard lock(creation_mutex_);
    CUcontext context = context_;
    if (context == nullptr) check(cuDevicePrimaryCtxRetain(&context, handle_), "cuDevicePrimaryCtxRetain");
    return context_ = context;
  }

  CUstream new_stream(Use use) {
    const Scope scope(*this);
    // The driver clamps this to its highest priority. A copy within a device may be a kernel, which then
    // need not queue behind all of the user's.
    const int priority = use == Use::kCopies ? -100 : 0;
    CUstream stream = nullptr;
    check(cuStreamCreateWithPriority(&stream, CU_STREAM_NON_BLOCKING, priority),
          "cuStreamCreateWithPriority");
    return stream;
  }

  CUstream next_stream(Use use) {
    Streams& streams = streams_.at(static_cast<std::size_t>(use));
    const std::size_t count = use == Use::kCopies ? kCopyStreams : streams.all.size();
    std::atomic<CUstream>& chosen = streams.all.at(streams.next++ % count);
    if (CUstream known = chosen.load(std::memory_order_acquire)) return known;
    const std::lock_guard lock(streams.creation_mutex);
    if (chosen == nullptr) chosen = new_stream(use);
    return chosen;
  }

  /// Within a `Scope`.
  CUevent take_event() {
    CUevent event = nullptr;
    if (const std::lock_guard lock(events_mutex_); !idle_events_.empty()) {
      event = idle_events_.back();
      idle_events_.pop_back();
      return event;
    }
    check(cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "cuEventCreate");
    return event;
  }

  /// The event may still be pending. Reusing it is safe, since a wait binds to the record before it.
  void give_back(CUevent event) {
    const std::lock_guard lock(events_mutex_);
    idle_events_.push_back(event);
  }

  const Device device;
  /// By the ordinal of another device: whether enabling access to its memory has been tried.
  std::array<std::atomic<bool>, 256> peer_access_tried{};

 private:
  /// One for each direction of a bus. More would make it likelier that one shares a hardware queue with a
  /// blocked stream.
  static constexpr std::size_t kCopyStreams = 2;

  struct Streams {
    std::mutex creation_mutex;
    std::array<std::atomic<CUstream>, 8> all{};
    std::atomic<std::size_t> next = 0;
  };

  CUdevice handle_ = 0;
  std::mutex creation_mutex_;
  std::atomic<CUcontext> context_ = nullptr;
  std::array<Streams, 2> streams_;
  std::mutex events_mutex_;
  std::vector<CUevent> idle_events_;
};

}  // namespace tensorway::cuda
