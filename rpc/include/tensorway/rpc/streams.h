#pragma once

#include <atomic>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <vector>

#include "tensorway/device.h"
#include "tensorway/pipe.h"

namespace tensorway::rpc {

namespace detail {
class DevicePlacement;
}  // namespace detail

/// The streams that an agent keeps on its devices, and the rules by which tensors pass between those and the
/// user's. Any thread may use it, but not under the progress lock. It may outlive its agent. It never waits
/// for a device, and throws as `DeviceRuntime` does.
///
/// A tensor that has arrived is complete, so no stream has to wait for it. But its memory returns to the
/// allocator with its last owner, which therefore has to know of every stream that has work for it.
class Streams {
 public:
  /// Makes one of the agent's streams current on each of its devices, until its end. Every handler runs in
  /// one. Those of one lane get the same streams, which keeps their work in order.
  class Scope {
   public:
    explicit Scope(Streams& streams, Lane lane = kNoLane) {
      if (!streams.empty()) enter(streams, lane);
    }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;
    ~Scope() {
      if (!outer_.empty()) leave();
    }

   private:
    void enter(Streams& streams, Lane lane);
    void leave() noexcept;

    DeviceRuntime* runtime_ = nullptr;
    CaptureMode outer_mode_ = CaptureMode::kGlobal;
    tensorway::detail::Vector<std::pair<Device, Stream>> outer_;
  };

  /// A result on its way from the streams that make it to those that use it.
  class Handover {
   public:
    /// Empty: `take` does nothing.
    Handover() = default;
    /// Records an event on each of this thread's current streams. `tensors` are as for `use`.
    Handover(std::shared_ptr<Streams> streams, std::vector<Buffer> tensors);

    /// Makes this thread's current streams wait for those events, and calls `use`. Repeatable.
    void take() const;

   private:
    std::shared_ptr<Streams> streams_;
    std::vector<Buffer> tensors_;
    std::vector<std::pair<Device, std::shared_ptr<Event>>> events_;
  };

  /// `runtime` is called only when a device is used.
  Streams(std::span<const Device> devices, std::function<DeviceRuntime&()> runtime);
  ~Streams();

  /// Whether the agent has no device but the CPU.
  [[nodiscard]] bool empty() const { return devices_.empty(); }

  /// This thread's current stream on each device, for work that goes on later.
  using Current = tensorway::detail::Vector<std::pair<Device, Stream>>;
  [[nodiscard]] Current current() const;
  void make_current(const Current& streams) const;

  /// A lane for a `Scope` that has to be entered again with the same streams. They take turns.
  Lane next_lane() { return static_cast<Lane>(scopes_.fetch_add(1, std::memory_order_relaxed)) | 1U << 31; }

  /// Lets this thread's current streams work on `tensors`, which may then be dropped before that work is
  /// done. Those on a device are from the runtime's `allocate`, as a response's are.
  void use(std::span<const Buffer> tensors);

 private:
  friend class detail::DevicePlacement;
  class OnDevice;

  /// Uninitialised memory for a tensor that is about to arrive on one of the devices.
  Buffer allocate(Device device, std::size_t size);

  const std::function<DeviceRuntime&()> runtime_;
  std::map<Device, std::unique_ptr<OnDevice>> devices_;
  std::atomic<std::size_t> scopes_ = 0;
};

}  // namespace tensorway::rpc
