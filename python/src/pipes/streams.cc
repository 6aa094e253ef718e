#include "streams.h"

#include <cstring>
#include <list>
#include <map>
#include <thread>

#include "memory.h"
#include "tensorway/detail/storage_hold.h"
#include "tensorway/device.h"
#include "tensorway/registry.h"

namespace tensorway::python {
namespace {

constexpr std::chrono::microseconds kCopyPollInterval{100};

DeviceDriver& cuda_of(const Context& context) { return context.registry().driver(DeviceType::kCuda); }

/// The streams that pipes have made on one GPU. Owned by the GIL.
struct GpuStreams {
  std::optional<Stream> for_allocations;
  /// Those whose lease has ended, oldest first. They may still wait for the producer of their last call.
  std::list<Stream> released;
};

GpuStreams& streams_of(Device device) {
  // Never destroyed, since the interpreter may drop a lease very late.
  static auto& all = *new std::map<Device, GpuStreams>;
  return all[device];
}

/// A stream that had no work when it was taken, and that no other call gets until it has none again. So a
/// producer that is blocked holds up only its own arrays. Owned by the GIL.
class StreamLease {
 public:
  StreamLease(const Context& context, std::uint8_t gpu)
      : driver_(cuda_of(context)), device_(cuda_or_cpu(gpu)) {
    std::list<Stream>& released = streams_of(device_).released;
    const auto idle =
        std::ranges::find_if(released, [&](Stream stream) { return !driver_.record(device_, stream); });
    if (idle == released.end()) {
      stream_ = driver_.new_stream(device_);
    } else {
      stream_ = *idle;
      released.erase(idle);
    }
  }
  StreamLease(const StreamLease&) = delete;
  StreamLease& operator=(const StreamLease&) = delete;
  ~StreamLease() { streams_of(device_).released.push_back(stream_); }

  [[nodiscard]] std::uintptr_t handle() const { return reinterpret_cast<std::uintptr_t>(stream_.handle); }

  /// Makes this stream wait for the work that `other` has now.
  void wait_for(std::uintptr_t other) const {
    if (const auto event = driver_.record(device_, {pointer_at(other)}))
      driver_.wait(device_, stream_, *event);
  }

 private:
  DeviceDriver& driver_;
  Device device_;
  Stream stream_;
};

py::object with_gpu(const Context& context, std::uint8_t gpu, py::handle function) {
  py::object result;
  cuda_of(context).with_device(cuda_or_cpu(gpu), [&] { result = call(function); });
  return result;
}

/// Copies between buffers of one size and device, after the work of the target's stream, and waits for that.
void copy_buffer(const Context& context, const Buffer& target, const Buffer& source) {
  const NoGil no_gil;
  detail::note_write(target.owner);
  if (target.device.is_cpu()) {
    std::memcpy(target.data, source.data, target.size);
  } else {
    DeviceDriver& driver = cuda_of(context);
    driver.copy(target.data, source.data, target.size, target.device, target.stream);
    const std::shared_ptr<Event> copied = driver.record(target.device, target.stream);
    while (copied && !copied->done()) std::this_thread::sleep_for(kCopyPollInterval);
  }
  detail::note_write(target.owner);
}

}  // namespace

Buffer allocate_on_gpu(const Context& context, std::size_t size, std::uint8_t gpu) {
  DeviceDriver& driver = cuda_of(context);
  const Device device = cuda_or_cpu(gpu);
  std::optional<Stream>& stream = streams_of(device).for_allocations;
  if (!stream) stream = driver.new_stream(device);
  return driver.allocate(device, size, *stream);
}

void bind_streams(py::module_& module) {
  py::class_<StreamLease>(module, "StreamLease")
      .def(py::init<const Context&, std::uint8_t>())
      .def_property_readonly("handle", &StreamLease::handle)
      .def("wait_for", &StreamLease::wait_for);
  module.def("with_gpu", with_gpu);
  module.def("copy", copy_buffer);
  module.def("record_use", [](const Context& context, const Buffer& buffer, std::uintptr_t stream) {
    cuda_of(context).record_foreign_use(buffer, {pointer_at(stream)});
  });
}

}  // namespace tensorway::python
