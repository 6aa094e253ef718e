#include "tensorway/torch/devices.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "common/device_memory.h"
#include "common/torch_state.h"
#include "tensorway/backend/attempt.h"
#include "tensorway/error.h"
#include "tensorway/tensorway.h"

namespace tensorway::rpc {
namespace {

/// The deleter of a buffer's owner, by whose type `std::get_deleter` finds the storage again.
struct StorageKeeper {
  c10::Storage storage;
  std::shared_ptr<void> hold;
  void operator()(void* /*data*/) { *this = {}; }
};

/// For what torch's generic interface lacks: streams of one's own, and the mode of graph captures.
DeviceDriver& cuda_driver() {
  static DeviceDriver& driver = builtin_registry().driver(DeviceType::kCuda);
  return driver;
}

/// Runs `action`, and turns torch's errors into tensorway's. It relaxes the thread's capture mode meanwhile,
/// or else a query or an allocation would spoil a graph that another thread is capturing.
template <typename Action>
auto with_torch_errors(c10::Device device, Action action) try {
  const CaptureMode outer = cuda_driver().exchange_capture_mode(CaptureMode::kRelaxed);
  const auto restore = c10::make_scope_exit([outer] { cuda_driver().exchange_capture_mode(outer); });
  return action();
} catch (const c10::OutOfMemoryError& error) {
  throw Overloaded(error.what_without_backtrace());
} catch (const c10::Error& error) {
  throw InvalidArgument("cannot use " + device.str() + ": " + error.what_without_backtrace());
}

/// Torch's event calls select their device and then the thread's previous one, which makes a context on
/// device 0 in a thread that never chose any. A guard around them puts the previous one back without that.
template <typename Action>
auto on_device(c10::Device device, Action action) {
  return with_torch_errors(device, [&] {
    const c10::DeviceGuard guard(device);
    return action();
  });
}

class TorchEvent final : public Event {
 public:
  /// With the stream's device current.
  explicit TorchEvent(c10::Stream stream) : device_(stream.device()), event_(device_.type()) {
    event_->record(stream);
  }
  TorchEvent(const TorchEvent&) = delete;
  TorchEvent& operator=(const TorchEvent&) = delete;

  ~TorchEvent() override {
    try {
      on_device(device_, [this] { event_.reset(); });
    } catch (const Error&) {
      // The device has failed, and its next use reports that.
    }
  }

  [[nodiscard]] bool done() const override {
    return on_device(device_, [this] { return event_->query(); });
  }
  void block(c10::Stream stream) const { event_->block(stream); }

 private:
  c10::Device device_;
  std::optional<c10::Event> event_;
};

/// Gives out the driver's own stream handles, so a buffer from here may also go to a plain pipe.
class TorchRuntime final : public DeviceRuntime {
 public:
  explicit TorchRuntime(c10::DeviceType type) : torch_(type) {}

  [[nodiscard]] c10::DeviceType type() const { return torch_.type(); }

  std::size_t device_count() override { return torch_.deviceCount(); }

  Stream current_stream(Device device) override {
    const c10::Device own = find(device);
    return on_device(own, [&] { return register_stream(torch_.getStream(own)); });
  }

  void set_current_stream(Device device, Stream stream) override {
    const c10::Device own = find(device);
    with_torch_errors(own, [&] { torch_.exchangeStream(find(own, stream)); });
  }

  // Torch's pool hands the same 32 streams to the program, its process groups and its graph captures.
  Stream pool_stream(Device device) override { return adopt(device, &DeviceDriver::pool_stream); }
  Stream new_stream(Device device) override { return adopt(device, &DeviceDriver::new_stream); }

  CaptureMode exchange_capture_mode(CaptureMode mode) noexcept override {
    // Without a driver there is no capture, and whatever uses the device next says why there is none.
    attempt(ErrorKind::kInvalidArgument, [&] { mode = cuda_driver().exchange_capture_mode(mode); });
    return mode;
  }

  std::shared_ptr<Event> record(Device device, Stream stream) override {
    const c10::Device own = find(device);
    return on_device(own, [&] {
      const c10::Stream found = find(own, stream);
      return torch_.queryStream(found) ? nullptr : std::make_shared<TorchEvent>(found);
    });
  }

  void wait(Device device, Stream stream, const Event& event) override {
    const c10::Device own = find(device);
    on_device(own, [&] { static_cast<const TorchEvent&>(event).block(find(own, stream)); });
  }

  Buffer allocate(Device device, std::size_t size, Stream stream) override {
    const c10::Device own = find(device);
    return with_torch_errors(own, [&] {
      const c10::StreamGuard guard(find(own, stream));
      return detail::buffer_of(detail::allocate_storage(own, size));
    });
  }

  void record_use(const Buffer& buffer, Stream stream) override {
    const c10::Device own = find(buffer.device);
    with_torch_errors(
        own, [&] { torch_.recordDataPtrOnStream(detail::storage_of(buffer).data_ptr(), find(own, stream)); });
  }

  c10::Stream new_torch_stream(Device device) { return find(find(device), new_stream(device)); }

 private:
  /// The id of a stream that torch did not make is its handle, as in `getStreamFromExternal`.
  Stream adopt(Device device, Stream (DeviceRuntime::*make)(Device)) {
    const c10::Device own = find(device);
    const Stream made = (cuda_driver().*make)(device);
    const c10::Stream stream(c10::Stream::UNSAFE, own, reinterpret_cast<c10::StreamId>(made.handle));
    return on_device(own, [&] { return register_stream(stream); });
  }

  c10::Device find(Device device) {
    if (device.is_cpu() || device.index >= device_count()) {
      throw InvalidArgument("torch has no " + to_string(device) + ": it sees " +
                            std::to_string(device_count()) + " devices (CUDA_VISIBLE_DEVICES limits them)");
    }
    return {type(), static_cast<c10::DeviceIndex>(device.index)};
  }

  /// Returns the stream's handle, and remembers it for `find`, since torch's generic interface cannot turn a
  /// handle into a stream.
  Stream register_stream(c10::Stream stream) {
    void* handle = torch_.getStreamNativeHandle(stream);
    const std::lock_guard lock(mutex_);
    streams_.insert_or_assign({stream.device_index(), handle}, stream);
    return {handle};
  }

  c10::Stream find(c10::Device device, Stream stream) {
    const std::lock_guard lock(mutex_);
    const auto found = streams_.find({device.index(), stream.handle});
    if (found != streams_.end()) return found->second;
    if (stream.handle == nullptr) return torch_.getDefaultStream(device);
    throw InvalidArgument(
        "a buffer on " + device.str() +
        " has a stream that torch does not know; take it from the runtime's current_stream");
  }

  const c10::impl::VirtualGuardImpl torch_;
  std::mutex mutex_;
  std::map<std::pair<c10::DeviceIndex, void*>, c10::Stream> streams_;
};

/// Never freed: events and buffers may outlast everything else.
std::atomic<TorchRuntime*> active_runtime = nullptr;

}  // namespace

DeviceRuntime& torch_runtime(c10::DeviceType type) {
  const auto name = [](c10::DeviceType of) { return c10::DeviceTypeName(of, /*lower_case=*/true); };
  TorchRuntime* runtime = active_runtime.load();
  if (runtime == nullptr) {
    if (type == at::kCPU || type == at::kMeta || !c10::impl::hasDeviceGuardImpl(type))
      throw InvalidArgument("this torch has no streams for devices of type " + name(type));
    auto fresh = std::make_unique<TorchRuntime>(type);
    if (active_runtime.compare_exchange_strong(runtime, fresh.get())) runtime = fresh.release();
  }
  if (runtime->type() != type) {
    throw InvalidArgument("a process can use one type of device beside the CPU, and this one uses " +
                          name(runtime->type()) + ", not " + name(type));
  }
  return *runtime;
}

Device device_of(c10::Device device) {
  if (device.is_cpu()) return {};
  torch_runtime(device.type());
  if (!device.has_index()) throw InvalidArgument("the device " + device.str() + " needs an index");
  return detail::device_in_map(device);
}

c10::Stream detail::new_stream(c10::Device device) {
  const Device own = device_of(device);
  return active_runtime.load()->new_torch_stream(own);
}

Device detail::device_in_map(c10::Device device) {
  return device.is_cpu() ? Device() : Device{DeviceType::kCuda, static_cast<std::uint8_t>(device.index())};
}

c10::Device detail::torch_device(Device device) {
  if (device.is_cpu()) return at::kCPU;
  const TorchRuntime* runtime = active_runtime.load();
  return {runtime != nullptr ? runtime->type() : at::kCUDA, static_cast<c10::DeviceIndex>(device.index)};
}

std::vector<c10::Storage> detail::storages_of(const at::Tensor& tensor) {
  std::vector<c10::Storage> storages;
  const auto add = [&](const at::Tensor& part) {
    if (part.has_storage()) storages.push_back(part.storage());
  };
  if (tensor.key_set().has(c10::DispatchKey::Python)) return storages;
  if (tensor.layout() == at::kStrided) {
    add(tensor);
  } else {
    std::ranges::for_each(sparse_parts(tensor), add);
  }
  return storages;
}

std::vector<Buffer> device_memory_of(std::span<const at::Tensor> tensors) {
  std::vector<Buffer> buffers;
  const TorchRuntime* runtime = active_runtime.load();
  for (const at::Tensor& tensor : tensors) {
    if (runtime == nullptr || !tensor.defined() || tensor.key_set().has(c10::DispatchKey::Python) ||
        tensor.device().type() != runtime->type()) {
      continue;
    }
    for (c10::Storage& storage : detail::storages_of(tensor))
      buffers.push_back(detail::buffer_of(std::move(storage)));
  }
  return buffers;
}

const c10::Storage& detail::storage_of(const Buffer& buffer) {
  if (const auto* keeper = std::get_deleter<StorageKeeper>(buffer.owner)) return keeper->storage;
  throw InvalidArgument("a buffer on " + to_string(buffer.device) +
                        " is not in torch's memory; set AgentOptions::runtime to torch_runtime()");
}

Buffer detail::buffer_of(c10::Storage storage, std::shared_ptr<void> hold) {
  const Device device = device_of(storage.device());
  // Asking for mutable data would copy a copy-on-write storage, and a buffer being sent is only read.
  void* data = storage.data_ptr().get();
  const std::size_t size = storage.nbytes();
  return {data, size, std::shared_ptr<void>(data, StorageKeeper{std::move(storage), std::move(hold)}), device,
          active_runtime.load()->current_stream(device)};
}

c10::Storage detail::storage_for_use(const Buffer& buffer) {
  TorchRuntime* runtime = active_runtime.load();
  if (runtime == nullptr || buffer.size > 0) {
    // Without a runtime no buffer is torch's, and this throws.
    const c10::Storage& storage = storage_of(buffer);
    runtime->record_use(buffer, runtime->current_stream(buffer.device));
    return storage;
  }
  return storage_of(runtime->allocate(buffer.device, 0, runtime->current_stream(buffer.device)));
}

}  // namespace tensorway::rpc
