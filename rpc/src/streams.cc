#include "tensorway/rpc/streams.h"

#include <array>
#include <mutex>
#include <optional>

#include "tensorway/backend/attempt.h"

namespace tensorway::rpc {

/// The agent's streams on one device. They are created at first use, since that makes a context on the
/// device.
class Streams::OnDevice {
 public:
  struct Taken {
    /// Incoming tensors are allocated on this stream, because a caching allocator keeps its memory by stream.
    /// No work runs on it, so no handler or program can hold up the next tensor.
    Stream arrivals;
    /// Enough for handlers to overlap, and few enough for the allocator to reuse what they free.
    std::array<Stream, 8> work;
  };

  const Taken& get(DeviceRuntime& runtime, Device device) {
    const std::lock_guard lock(mutex_);
    if (!taken_) {
      Taken taken{runtime.new_stream(device), {}};
      for (Stream& stream : taken.work) {
        stream = runtime.pool_stream(device);
        // A runtime that cannot create streams has taken `arrivals` from its pool too.
        if (stream.handle == taken.arrivals.handle) stream = runtime.pool_stream(device);
      }
      taken_ = taken;
    }
    return *taken_;
  }

 private:
  std::mutex mutex_;
  std::optional<Taken> taken_;
};

Streams::Streams(std::span<const Device> devices, std::function<DeviceRuntime&()> runtime)
    : runtime_(std::move(runtime)) {
  for (const Device device : devices) {
    if (!device.is_cpu()) devices_.emplace(device, std::make_unique<OnDevice>());
  }
}

Streams::~Streams() = default;

Streams::Current Streams::current() const {
  Current streams;
  for (const auto& [device, own] : devices_) streams.emplace_back(device, runtime_().current_stream(device));
  return streams;
}

void Streams::make_current(const Current& streams) const {
  for (const auto& [device, stream] : streams) runtime_().set_current_stream(device, stream);
}

void Streams::use(std::span<const Buffer> tensors) {
  for (const Buffer& tensor : tensors) {
    if (tensor.device.is_cpu() || tensor.size == 0) continue;
    DeviceRuntime& runtime = runtime_();
    runtime.record_use(tensor, runtime.current_stream(tensor.device));
  }
}

Buffer Streams::allocate(Device device, std::size_t size) {
  DeviceRuntime& runtime = runtime_();
  return runtime.allocate(device, size, devices_.at(device)->get(runtime, device).arrivals);
}

void Streams::Scope::enter(Streams& streams, Lane lane) try {
  runtime_ = &streams.runtime_();
  // A handler or callback runs when it is due, whatever another thread is capturing.
  outer_mode_ = runtime_->exchange_capture_mode(CaptureMode::kRelaxed);
  if (lane == kNoLane) lane = streams.next_lane();
  for (const auto& [device, own] : streams.devices_) {
    const auto& work = own->get(*runtime_, device).work;
    outer_.emplace_back(device, runtime_->current_stream(device));
    runtime_->set_current_stream(device, work[lane % work.size()]);
  }
} catch (...) {
  leave();
  throw;
}

void Streams::Scope::leave() noexcept {
  if (runtime_ != nullptr) runtime_->exchange_capture_mode(outer_mode_);
  // Only a failed device throws here, and its next use reports that.
  for (const auto& outer : outer_)
    attempt(ErrorKind::kInvalidArgument, [&] { runtime_->set_current_stream(outer.first, outer.second); });
}

Streams::Handover::Handover(std::shared_ptr<Streams> streams, std::vector<Buffer> tensors)
    : streams_(std::move(streams)), tensors_(std::move(tensors)) {
  for (const auto& [device, own] : streams_->devices_) {
    DeviceRuntime& runtime = streams_->runtime_();
    if (auto event = runtime.record(device, runtime.current_stream(device)))
      events_.emplace_back(device, std::move(event));
  }
}

void Streams::Handover::take() const {
  if (!streams_) return;
  for (const auto& [device, event] : events_) {
    DeviceRuntime& runtime = streams_->runtime_();
    runtime.wait(device, runtime.current_stream(device), *event);
  }
  streams_->use(tensors_);
}

}  // namespace tensorway::rpc
