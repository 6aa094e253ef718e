#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <span>

#include "tensorway/buffer.h"
#include "tensorway/future.h"

namespace tensorway {

/// A point in a stream's work. Any thread may use it, but not under the progress lock, nor drop it there.
class Event {
 public:
  virtual ~Event() = default;

  /// Never blocks. Throws `Error` if the device has failed.
  [[nodiscard]] virtual bool done() const = 0;
};

/// Which captures of a graph forbid a thread's queries and allocations: any thread's, its own, or none. A
/// forbidden call also spoils the capture. The values are CUDA's.
enum class CaptureMode : std::uint8_t { kGlobal = 0, kThreadLocal = 1, kRelaxed = 2 };

struct DeviceCopy {
  void* target = nullptr;
  const void* source = nullptr;
  std::size_t size = 0;
};

/// The streams, events and memory of one type of device, as the program that uses tensorway knows them. A
/// framework implements it, so that an agent works with the framework's current streams and allocator.
///
/// Any thread may use it, but not under the progress lock. No method waits for a device, and none touches a
/// device that it was not given. They throw `InvalidArgument` for a device that is missing or has failed.
class DeviceRuntime {
 public:
  virtual ~DeviceRuntime() = default;

  [[nodiscard]] virtual std::size_t device_count() = 0;

  /// Of the calling thread.
  [[nodiscard]] virtual Stream current_stream(Device device) = 0;
  virtual void set_current_stream(Device device, Stream stream) = 0;
  /// The next of a few streams that last as long as the process, and do not wait for the default stream.
  [[nodiscard]] virtual Stream pool_stream(Device device) = 0;
  /// Another of that kind, which nobody else gets, if the runtime can make one.
  [[nodiscard]] virtual Stream new_stream(Device device) { return pool_stream(device); }

  /// Sets the calling thread's mode, and gives the one that it had. The other methods need no help with this.
  virtual CaptureMode exchange_capture_mode(CaptureMode mode) noexcept { return mode; }

  /// The end of the work that is in `stream` now. May be null if there is none.
  [[nodiscard]] virtual std::shared_ptr<Event> record(Device device, Stream stream) = 0;
  /// Holds back the later work of `stream` until `event`, which this runtime recorded.
  virtual void wait(Device device, Stream stream, const Event& event) = 0;

  /// Uninitialised memory for use in the order of `stream`, which becomes the buffer's. Its last owner may go
  /// while that stream still has work for it, but not after the stream. Throws `Overloaded` when memory runs
  /// out.
  [[nodiscard]] virtual Buffer allocate(Device device, std::size_t size, Stream stream) = 0;
  /// Extends that promise to another stream, for a buffer from `allocate`.
  virtual void record_use(const Buffer& buffer, Stream stream) = 0;
};

/// The runtime that tensorway brings itself, with all that channels need as well. Its streams are the
/// device's own handles, such as `CUstream`. The same rules apply.
class DeviceDriver : public DeviceRuntime {
 public:
  /// The next of a few streams that are kept for copies. They wait for no other stream, except that the
  /// hardware may put several streams in one queue.
  [[nodiscard]] virtual Stream copy_stream(Device device) = 0;
  /// Enqueues a copy on a stream of `device`. Either end may be on the host, or be another process's memory
  /// that is mapped for `device`. Host memory that is not pinned makes the caller wait for that stream.
  virtual void copy(void* target, const void* source, std::size_t size, Device device, Stream stream) = 0;
  /// The same for several copies, in no order among them.
  virtual void copy_all(std::span<const DeviceCopy> copies, Device device, Stream stream) {
    for (const DeviceCopy& each : copies) copy(each.target, each.source, each.size, device, stream);
  }
  /// One copy from another device of this process to `device`: directly, if the hardware can.
  virtual void copy_from(Device other, void* target, const void* source, std::size_t size, Device device,
                         Stream stream) = 0;
  /// As `record_use`, for a stream that may be destroyed before the buffer is, or belong to one thread.
  /// Unless it is the default stream, the memory is never used again, but given back to the device.
  virtual void record_foreign_use(const Buffer& buffer, Stream stream) { record_use(buffer, stream); }
  /// Gives the device and pinned memory that lies idle back, which waits for the devices that have any. After
  /// `limit` it returns, and that goes on in the background.
  virtual void empty_cache(Timeout /*limit*/) {}
  /// Blocks until the device has done all its work, the user's too. For failures that leave no other way.
  virtual void drain(Device device) = 0;
  /// CPU memory that any device copies at full speed. No copy may be under way when its last owner goes.
  /// May take milliseconds, unless a buffer of that size was freed lately.
  [[nodiscard]] virtual Buffer allocate_pinned(Device device, std::size_t size) = 0;
  /// Enqueues a call on a thread of the device's, which holds the stream up for as long as it runs. It must
  /// not use the device, nor throw. Tests of order use it in place of a slow kernel. If the device fails
  /// first, `function` is neither run nor destroyed.
  virtual void call(Device device, Stream stream, std::function<void()> function) = 0;
  /// Runs `action` with `device` as the thread's current one, as other libraries for that device expect.
  virtual void with_device(Device device, const std::function<void()>& action) = 0;
};

}  // namespace tensorway
