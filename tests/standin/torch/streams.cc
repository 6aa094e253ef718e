#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <cuda.h>

#include <array>
#include <mutex>

#include "device.h"

namespace standin {
namespace {

/// Torch's, which have nothing to do with the current streams of tensorway's own runtime.
thread_local std::array<c10::StreamId, 8> streams{};
thread_local c10::DeviceIndex selected = 0;

/// All who ask for a stream get these in turn.
constexpr std::size_t kPoolSize = 32;

/// Never destroyed. The mutex owns it.
struct State {
  CUcontext context = nullptr;
  std::array<CUstream, kPoolSize> pool{};
  std::size_t handed_out = 0;
};
std::mutex state_mutex;
std::array<State, 8> states;

// As with CUDA, a stream's id is 0 for the default one, odd for one of the pool, and else a foreign handle.
c10::Stream next_of_pool(c10::Device device) {
  std::size_t index = 0;
  with_device(device, [&] {
    const std::lock_guard lock(state_mutex);
    State& state = states.at(device.index());
    index = state.handed_out++ % kPoolSize;
    if (state.pool.at(index) == nullptr) check(cuStreamCreate(&state.pool.at(index), CU_STREAM_NON_BLOCKING));
  });
  return c10::Stream(c10::Stream::UNSAFE, device, static_cast<c10::StreamId>(2 * index + 1));
}

bool is_over(CUresult result) {
  if (result != CUDA_ERROR_NOT_READY) check(result);
  return result == CUDA_SUCCESS;
}

/// Makes contexts where torch's CUDA guard does: on selecting another device, except to restore one.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  [[nodiscard]] c10::DeviceType type() const override { return kType; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override {
    return static_cast<c10::DeviceIndex>(device_count());
  }

  [[nodiscard]] c10::Device getDevice() const override { return current_device(); }
  void setDevice(c10::Device device) const override {
    if (device.index() != selected) with_device(device, [] {});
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
    return c10::Stream(c10::Stream::DEFAULT, device);
  }
  [[nodiscard]] c10::Stream getStreamFromGlobalPool(c10::Device device, bool /*urgent*/) const override {
    return next_of_pool(device);
  }
  [[nodiscard]] c10::Stream getNewStream(c10::Device device, int /*priority*/) const override {
    return next_of_pool(device);
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = current_stream(stream.device());
    streams.at(stream.device_index()) = stream.id();
    return before;
  }
  [[nodiscard]] void* getStreamNativeHandle(c10::Stream stream) const override { return handle_of(stream); }
  [[nodiscard]] bool queryStream(const c10::Stream& stream) const override {
    bool idle = false;
    with_device(stream.device(), [&] { idle = is_over(cuStreamQuery(handle_of(stream))); });
    return idle;
  }
  void synchronizeStream(const c10::Stream& stream) const override { synchronize(stream); }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex /*device*/,
              c10::EventFlag /*flag*/) const override {
    visit(stream.device());
    delete static_cast<Event*>(std::exchange(*event, new Event(stream)));
  }
  void block(void* event, const c10::Stream& stream) const override {
    visit(stream.device());
    if (event != nullptr) static_cast<Event*>(event)->hold_back(stream);
  }
  bool queryEvent(void* event) const override {
    return event == nullptr || static_cast<Event*>(event)->done();
  }
  void destroyEvent(void* event, c10::DeviceIndex device) const noexcept override {
    visit({kType, device});
    delete static_cast<Event*>(event);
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

const c10::impl::DeviceGuardImplRegistrar guard_registration(kType, new Guard);
const bool hooked = kType != c10::kCUDA && (at::RegisterPrivateUse1HooksInterface(new Hooks), true);

}  // namespace

int device_count() {
  int count = 0;
  return cuInit(0) == CUDA_SUCCESS && cuDeviceGetCount(&count) == CUDA_SUCCESS ? count : 0;
}

void check(CUresult result) {
  const char* text = nullptr;
  cuGetErrorString(result, &text);
  TORCH_CHECK(result == CUDA_SUCCESS, "the driver refuses: ", text != nullptr ? text : "unknown error");
}

void with_device(c10::Device device, const std::function<void()>& action) {
  TORCH_CHECK(device.has_index() && device.index() < device_count(), "there is no device ", device);
  {
    const std::lock_guard lock(state_mutex);
    CUcontext& context = states.at(device.index()).context;
    if (context == nullptr) check(cuDevicePrimaryCtxRetain(&context, device.index()));
    check(cuCtxPushCurrent(context));
  }
  const auto restore = c10::make_scope_exit([] { cuCtxPopCurrent(nullptr); });
  action();
}

CUstream handle_of(c10::Stream stream) {
  if (stream.id() % 2 == 0) return reinterpret_cast<CUstream>(stream.id());
  const std::lock_guard lock(state_mutex);
  return states.at(stream.device_index()).pool.at(stream.id() / 2);
}

Event::Event(c10::Stream stream) {
  with_device(stream.device(), [&] {
    check(cuEventCreate(&handle_, CU_EVENT_DISABLE_TIMING));
    check(cuEventRecord(handle_, handle_of(stream)));
  });
}

Event::~Event() { cuEventDestroy(handle_); }

bool Event::done() const { return is_over(cuEventQuery(handle_)); }

void Event::hold_back(c10::Stream stream) const {
  with_device(stream.device(), [&] { check(cuStreamWaitEvent(handle_of(stream), handle_, 0)); });
}

c10::Device current_device() { return {kType, selected}; }

c10::Stream current_stream(c10::Device device) {
  if (!device.has_index()) device = current_device();
  return c10::Stream(c10::Stream::UNSAFE, device, streams.at(device.index()));
}

void synchronize(c10::Stream stream) {
  with_device(stream.device(), [&] { check(cuStreamSynchronize(handle_of(stream))); });
}

}  // namespace standin
