#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <cuda.h>

#include <array>

#include "device.h"
#include "tensorway/tensorway.h"

namespace standin {
namespace {

/// Torch's, which have nothing to do with the current streams of tensorway's own runtime.
thread_local std::array<c10::StreamId, 8> streams{};
thread_local c10::DeviceIndex selected = 0;

using Recorded = std::shared_ptr<tensorway::Event>;

c10::Stream from_handle(c10::Device device, void* handle) {
  return c10::Stream(c10::Stream::UNSAFE, device, reinterpret_cast<c10::StreamId>(handle));
}

/// Makes contexts where torch's CUDA guard does: on selecting another device, except to restore one.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return kType; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(driver().device_count());
  }

  [[nodiscard]] c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override {
    if (device.index() != selected) driver().with_device(own(device), [] {});
    selected = device.index();
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override { selected = device.index(); }
  [[nodiscard]] c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }

  [[nodiscard]] c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  [[nodiscard]] c10::Stream getDefaultStream(c10::Device device) const override {
    return from_handle(device, nullptr);
  }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return from_handle(device, driver().pool_stream(own(device)).handle);
  }
  [[nodiscard]] c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    CUstream made = nullptr;
    driver().with_device(own(device), [&] { cuStreamCreate(&made, CU_STREAM_NON_BLOCKING); });
    return from_handle(device, made);
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = current_stream(stream.device());
    streams.at(stream.device_index()) = stream.id();
    return before;
  }
  [[nodiscard]] void* getStreamNativeHandle(c10::Stream stream) const override { return own(stream).handle; }
  [[nodiscard]] bool queryStream(const c10::Stream& stream) const override {
    return !driver().record(own(stream.device()), own(stream));
  }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    visit(stream.device());
    if (*event == nullptr) *event = new Recorded;
    *static_cast<Recorded*>(*event) = driver().record(own(stream.device()), own(stream));
  }
  void block(void* event, const c10::Stream& stream) const override {
    visit(stream.device());
    if (!queryEvent(event)) driver().wait(own(stream.device()), own(stream), **static_cast<Recorded*>(event));
  }
  bool queryEvent(void* event) const override {
    const auto* recorded = static_cast<Recorded*>(event);
    return recorded == nullptr || !*recorded || (*recorded)->done();
  }
  void destroyEvent(void* event, c10::DeviceIndex device) const noexcept override {
    visit({kType, device});
    delete static_cast<Recorded*>(event);
  }

  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    record_stream(memory, stream);
  }

 private:
  void visit(c10::Device device) const { setDevice(exchangeDevice(device)); }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return true; }
  [[nodiscard]] bool hasPrimaryContext(c10::DeviceIndex device) const override {
    unsigned flags = 0;
    int active = 0;
    return cuDevicePrimaryCtxGetState(device, &flags, &active) == CUDA_SUCCESS && active != 0;
  }
};

C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);
const bool hooked = (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

}  // namespace

tensorway::DeviceDriver& driver() {
  static tensorway::DeviceDriver& cuda = tensorway::builtin_registry().driver(tensorway::DeviceType::kCuda);
  return cuda;
}

c10::Device current_device() { return {kType, selected}; }

c10::Stream current_stream(c10::Device device) {
  if (!device.has_index()) device = current_device();
  return c10::Stream(c10::Stream::UNSAFE, device, streams.at(device.index()));
}

void synchronize(c10::Stream stream) {
  driver().with_device(own(stream.device()), [&] {
    TORCH_CHECK(cuStreamSynchronize(static_cast<CUstream>(own(stream).handle)) == CUDA_SUCCESS,
                "the device has failed");
  });
}

}  // namespace standin
