// The plugin that makes the CUDA driver a `DeviceDriver`.

#include <dlfcn.h>

#include <algorithm>
#include <deque>
#include <future>

#include "block_cache.h"
#include "tensorway/backend/attempt.h"
#include "tensorway/backend/background.h"
#include "tensorway/backend/plugin.h"
#include "tensorway/backend/process.h"

namespace tensorway::cuda {
namespace {

CUstream handle_of(Stream stream) { return static_cast<CUstream>(stream.handle); }

/// For the result of a query of an event or a stream.
bool is_over(CUresult result, const char* call) {
  if (result != CUDA_ERROR_NOT_READY) check(result, call);
  return result == CUDA_SUCCESS;
}

/// Returns false, having enqueued nothing, if this driver or this stream takes no batches.
bool copy_in_batch([[maybe_unused]] std::span<const DeviceCopy> copies, [[maybe_unused]] CUstream stream) {
#if CUDA_VERSION >= 13000
  // Linking it would keep the plugin from loading under an older driver.
  static const auto batch =
      reinterpret_cast<decltype(&cuMemcpyBatchAsync)>(dlsym(RTLD_DEFAULT, "cuMemcpyBatchAsync_v2"));
  if (batch == nullptr || stream == nullptr || stream == CU_STREAM_LEGACY) return false;
  std::vector<CUdeviceptr> targets;
  std::vector<CUdeviceptr> sources;
  std::vector<std::size_t> sizes;
  for (const DeviceCopy& copy : copies) {
    targets.push_back(address_of(copy.target));
    sources.push_back(address_of(copy.source));
    sizes.push_back(copy.size);
  }
  CUmemcpyAttributes attributes{};
  attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
  std::size_t first = 0;
  const CUresult result =
      batch(targets.data(), sources.data(), sizes.data(), sizes.size(), &attributes, &first, 1, stream);
  if (result != CUDA_ERROR_NOT_SUPPORTED) check(result, "cuMemcpyBatchAsync");
  return result == CUDA_SUCCESS;
#else
  return false;
#endif
}

/// Made within a `Gpu::Scope`.
class PooledEvent final : public Event {
 public:
  explicit PooledEvent(Gpu& gpu) : gpu_(gpu), handle_(gpu.take_event()) {}
  PooledEvent(const PooledEvent&) = delete;
  PooledEvent& operator=(const PooledEvent&) = delete;
  ~PooledEvent() override { gpu_.give_back(handle_); }

  [[nodiscard]] CUevent handle() const { return handle_; }

  [[nodiscard]] bool done() const override {
    const Gpu::Scope scope(gpu_);
    return is_over(cuEventQuery(handle_), "cuEventQuery");
  }

 private:
  Gpu& gpu_;
  CUevent handle_;
};

/// Never destroyed; any thread may use it.
class CudaDriver final : public DeviceDriver {
 public:
  CudaDriver() {
    check(cuInit(0), "cuInit");
    int count = 0;
    check(cuDeviceGetCount(&count), "cuDeviceGetCount");
    if (count == 0) throw InvalidArgument("the CUDA driver sees no device");
    for (int ordinal = 0; ordinal < std::min(count, 256); ++ordinal) devices_.emplace_back(ordinal);
  }

  std::size_t device_count() override { return devices_.size(); }

  Stream current_stream(Device device) override { return current_streams().at(index_of(device)); }
  void set_current_stream(Device device, Stream stream) override {
    current_streams().at(index_of(device)) = stream;
  }
  Stream pool_stream(Device device) override { return {gpu(device).next_stream(Gpu::Use::kPool)}; }
  Stream new_stream(Device device) override { return {gpu(device).new_stream(Gpu::Use::kPool)}; }
  Stream copy_stream(Device device) override { return {gpu(device).next_stream(Gpu::Use::kCopies)}; }

  CaptureMode exchange_capture_mode(CaptureMode mode) noexcept override {
    auto exchanged = static_cast<CUstreamCaptureMode>(mode);
    cuThreadExchangeStreamCaptureMode(&exchanged);
    return static_cast<CaptureMode>(exchanged);
  }

  std::shared_ptr<Event> record(Device device, Stream stream) override {
    const Gpu::Scope scope(gpu(device));
    // No event for an idle stream: even there it would take the device microseconds.
    if (is_over(cuStreamQuery(handle_of(stream)), "cuStreamQuery")) return nullptr;
    auto event = std::make_shared<PooledEvent>(gpu(device));
    check(cuEventRecord(event->handle(), handle_of(stream)), "cuEventRecord");
    return event;
  }

  void wait(Device device, Stream stream, const Event& event) override {
    const auto* ours = dynamic_cast<const PooledEvent*>(&event);
    if (ours == nullptr) throw InvalidArgument("cannot wait for an event of another runtime");
    const Gpu::Scope scope(gpu(device));
    check(cuStreamWaitEvent(handle_of(stream), ours->handle(), 0), "cuStreamWaitEvent");
  }

  Buffer allocate(Device device, std::size_t size, Stream stream) override {
    BlockCache& cache = devices_[index_of(device)].memory;
    if (size == 0) return {.device = device, .stream = stream};
    void* block = cache.take(size);
    return {block, size, {block, BufferDeleter{this, &cache, device, size, {stream.handle}}}, device, stream};
  }

  void record_use(const Buffer& buffer, Stream stream) override {
    auto* deleter = std::get_deleter<BufferDeleter>(buffer.owner);
    if (deleter == nullptr) return;
    const std::lock_guard lock(uses_mutex_);
    if (std::ranges::find(deleter->streams, stream.handle) == deleter->streams.end())
      deleter->streams.push_back(stream.handle);
  }

  void record_foreign_use(const Buffer& buffer, Stream stream) override {
    if (stream.handle == nullptr || stream.handle == CU_STREAM_LEGACY) return record_use(buffer, stream);
    const std::lock_guard lock(uses_mutex_);
    if (auto* deleter = std::get_deleter<BufferDeleter>(buffer.owner)) deleter->reusable = false;
  }

  void empty_cache(Timeout limit) override {
    if (generation_ != fork_generation()) return;
    // Each job has a share of the promise, which breaks when the last of them ends.
    auto pending = std::make_shared<std::promise<void>>();
    const std::future<void> over = pending->get_future();
    for (DeviceState& state : devices_) {
      if (state.memory.empty() && state.pinned.empty()) continue;
      run_in_background(state.gpu.device, [&state, pending] {
        const bool pinned = state.pinned.trim(0);
        return state.memory.trim(0) && pinned;
      });
    }
    pending.reset();
    limit ? static_cast<void>(over.wait_for(*limit)) : over.wait();
  }

  void copy_all(std::span<const DeviceCopy> copies, Device device, Stream stream) override {
    const Gpu::Scope scope(gpu(device));
    if (copies.size() > 1 && copy_in_batch(copies, handle_of(stream))) return;
    for (const DeviceCopy& copy : copies) {
      check(cuMemcpyAsync(address_of(copy.target), address_of(copy.source), copy.size, handle_of(stream)),
            "cuMemcpyAsync");
    }
  }

  void copy(void* target, const void* source, std::size_t size, Device device, Stream stream) override {
    copy_all(std::array{DeviceCopy{target, source, size}}, device, stream);
  }

  // Peer access does not cover memory from a pool or expandable segments, but cuMemcpyPeerAsync does.
  void copy_from(Device other, void* target, const void* source, std::size_t size, Device device,
                 Stream stream) override {
    Gpu& reader = gpu(device);
    const Gpu::Scope scope(reader);
    // It fails if the hardware cannot, if it was done already, or for too many peers. The copy works anyway.
    if (!reader.peer_access_tried.at(index_of(other)).exchange(true))
      cuCtxEnablePeerAccess(gpu(other).context(), 0);
    check(cuMemcpyPeerAsync(address_of(target), reader.context(), address_of(source), gpu(other).context(),
                            size, handle_of(stream)),
          "cuMemcpyPeerAsync");
  }

  void drain(Device device) override {
    const Gpu::Scope scope(gpu(device));
    check(cuCtxSynchronize(), "cuCtxSynchronize");
  }

  Buffer allocate_pinned(Device device, std::size_t size) override {
    BlockCache& cache = devices_[index_of(device)].pinned;
    if (size == 0) return {};
    void* block = cache.take(size);
    return {block, size, {block, BufferDeleter{this, &cache, device, size, {}}}};
  }

  void call(Device device, Stream stream, std::function<void()> function) override {
    using Function = std::function<void()>;
    auto boxed = std::make_unique<Function>(std::move(function));
    const Gpu::Scope scope(gpu(device));
    const CUhostFn run = [](void* box) { (*std::unique_ptr<Function>(static_cast<Function*>(box)))(); };
    check(cuLaunchHostFunc(handle_of(stream), run, boxed.get()), "cuLaunchHostFunc");
    static_cast<void>(boxed.release());
  }

  void with_device(Device device, const std::function<void()>& action) override {
    const Gpu::Scope scope(gpu(device));
    action();
  }

 private:
  struct DeviceState {
    explicit DeviceState(int ordinal) : gpu(ordinal) {}

    Gpu gpu;
    BlockCache memory{gpu, /*pinned=*/false};
    BlockCache pinned{gpu, /*pinned=*/true};
  };

  /// The deleter of a buffer.
  struct BufferDeleter {
    void operator()(void* block) const noexcept {
      // A device that has failed, or an exiting or forked process, has no use for the block any more.
      attempt(ErrorKind::kInvalidArgument, [&] {
        if (driver->generation_ != fork_generation()) return;
        std::vector<std::shared_ptr<Event>> last_uses;
        for (void* stream : streams) {
          if (auto event = driver->record(device, {stream})) last_uses.push_back(std::move(event));
        }
        reusable ? cache->give_back(block, size, std::move(last_uses)) : cache->retire(block, size);
      });
    }

    CudaDriver* driver;
    BlockCache* cache;
    Device device;
    std::size_t size;
    std::vector<void*> streams;
    bool reusable = true;
  };

  static std::array<Stream, 256>& current_streams() {
    thread_local std::array<Stream, 256> streams{};
    return streams;
  }

  [[nodiscard]] std::size_t index_of(Device device) const {
    if (generation_ != fork_generation())
      throw InvalidArgument(
          "CUDA cannot be used in a child that was forked after its first use; spawn the child");
    if (device.type != DeviceType::kCuda || device.index >= devices_.size()) {
      throw InvalidArgument("there is no GPU " + to_string(device) + ": the process sees " +
                            std::to_string(devices_.size()) + " (check CUDA_VISIBLE_DEVICES)");
    }
    return device.index;
  }

  Gpu& gpu(Device device) { return devices_[index_of(device)].gpu; }

  const std::uint32_t generation_ = fork_generation();
  std::deque<DeviceState> devices_;
  std::mutex uses_mutex_;
};

void add_to(Registry& registry) {
  static DeviceDriver& driver = *new CudaDriver;
  registry.add(DeviceType::kCuda, []() -> DeviceDriver& { return driver; });
}

}  // namespace
}  // namespace tensorway::cuda

const tensorway::Plugin* tensorway_plugin() {
  static const tensorway::Plugin plugin{.add_to = tensorway::cuda::add_to};
  return &plugin;
}
