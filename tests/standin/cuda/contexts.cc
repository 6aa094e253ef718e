// Initialisation, devices, contexts and the names of errors.

#include <pthread.h>
#include <sys/random.h>

#include <algorithm>
#include <atomic>
#include <string_view>

#include "cuda/driver.h"

namespace standin {
namespace {

std::atomic<bool> capturing = false;
thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

enum class Phase { kLoaded, kReady, kForked };
std::atomic<Phase> phase = Phase::kLoaded;

/// Has no destructor, so that it still works while a thread or the process ends.
struct ContextStack {
  static constexpr int kCapacity = 64;
  Context* entries[kCapacity];
  int depth;
};
thread_local ContextStack stack{};

/// As text, a device's UUID is GPU-5741ad1N-0000-..., where N is its physical index.
CUuuid uuid_of(int physical) {
  return {{0x57, 0x41, static_cast<char>(0xad), static_cast<char>(0x10 + physical)}};
}

/// The list ends at the first entry that names no new device.
std::vector<int> visible_devices(int count) {
  std::vector<int> devices;
  const char* variable = std::getenv("CUDA_VISIBLE_DEVICES");
  if (variable == nullptr) {
    for (int device = 0; device < count; ++device) devices.push_back(device);
    return devices;
  }
  for (std::string_view rest = variable; !rest.empty();) {
    const std::string_view entry = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.size(), entry.size() + 1));
    int device = 0;
    while (device < count && entry != std::to_string(device) &&
           !entry.starts_with("GPU-5741ad1" + std::to_string(device))) {
      ++device;
    }
    if (device == count || std::count(devices.begin(), devices.end(), device) != 0) break;
    devices.push_back(device);
  }
  return devices;
}

Context& context_of(CUdevice device) {
  require(device >= 0 && device < static_cast<int>(driver().contexts.size()), CUDA_ERROR_INVALID_DEVICE);
  return driver().contexts[device];
}

CUcontext handle_of(Context* context) { return reinterpret_cast<CUcontext>(context); }

Context& context_of(CUcontext handle) {
  require(handle != nullptr, CUDA_ERROR_INVALID_CONTEXT);
  for (Context& context : driver().contexts) {
    if (handle_of(&context) == handle) return context;
  }
  fatal("a context handle that the driver never gave out");
}

Context* top() { return stack.depth > 0 ? stack.entries[stack.depth - 1] : nullptr; }

void push(Context& context) {
  if (stack.depth == ContextStack::kCapacity) fatal("contexts are pushed and never popped");
  stack.entries[stack.depth++] = &context;
}

struct ErrorText {
  CUresult code;
  const char* name;
  const char* text;
};

#define STANDIN_ERROR(name, text) \
  ErrorText { CUDA_ERROR_##name, "CUDA_ERROR_" #name, text }
constexpr ErrorText kErrors[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    STANDIN_ERROR(INVALID_VALUE, "invalid argument"),
    STANDIN_ERROR(OUT_OF_MEMORY, "out of memory"),
    STANDIN_ERROR(NOT_INITIALIZED, "the driver is not initialised"),
    STANDIN_ERROR(NO_DEVICE, "no device is visible"),
    STANDIN_ERROR(INVALID_DEVICE, "no such device"),
    STANDIN_ERROR(INVALID_CONTEXT, "no context, or the wrong one"),
    STANDIN_ERROR(ALREADY_MAPPED, "already mapped"),
    STANDIN_ERROR(PEER_ACCESS_UNSUPPORTED, "these devices have no peer access"),
    STANDIN_ERROR(INVALID_HANDLE, "invalid handle"),
    STANDIN_ERROR(NOT_FOUND, "not found"),
    STANDIN_ERROR(NOT_READY, "not finished yet"),
    STANDIN_ERROR(ILLEGAL_ADDRESS, "a kernel made an illegal memory access"),
    STANDIN_ERROR(PEER_ACCESS_ALREADY_ENABLED, "peer access is on already"),
    STANDIN_ERROR(CONTEXT_IS_DESTROYED, "the context has been destroyed"),
    STANDIN_ERROR(STREAM_CAPTURE_UNSUPPORTED, "not permitted while another thread captures a graph"),
};

CUresult describe(CUresult code, const char* ErrorText::*field, const char** result) {
  *result = nullptr;
  for (const ErrorText& error : kErrors) {
    if (error.code == code) *result = error.*field;
  }
  return *result != nullptr ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

thread_local bool on_stream = false;

Driver& driver() {
  static auto* const instance = new Driver;
  return *instance;
}

bool usable(const char* caller) {
  if (on_stream) fatal(std::string("a host function called ") + caller);
  return phase == Phase::kReady;
}

Context& healthy(Context& context) {
  require(context.references > 0, CUDA_ERROR_CONTEXT_IS_DESTROYED);
  require(context.error == CUDA_SUCCESS, context.error);
  return context;
}

void require_no_capture() {
  require(!capturing || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED,
          CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED);
}

Context& current_context() {
  require(top() != nullptr, CUDA_ERROR_INVALID_CONTEXT);
  return healthy(*top());
}

bool can_access(int physical_device, int physical_peer) {
  return physical_device != physical_peer &&
         std::max(physical_device, physical_peer) != driver().physical_devices - 1;
}

std::uint64_t process_identity() {
  static const std::uint64_t identity = [] {
    std::uint64_t value = 0;
    if (getrandom(&value, sizeof value, 0) != sizeof value) fatal("getrandom failed");
    return value;
  }();
  return identity;
}

}  // namespace standin

using namespace standin;

CUresult cuGetErrorName(CUresult error, const char** name) { return describe(error, &ErrorText::name, name); }

CUresult cuGetErrorString(CUresult error, const char** text) {
  return describe(error, &ErrorText::text, text);
}

CUresult cuDriverGetVersion(int* version) {
  if (version == nullptr) return CUDA_ERROR_INVALID_VALUE;
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuInit(unsigned int flags) {
  if (flags != 0) return CUDA_ERROR_INVALID_VALUE;
  if (usable(__builtin_FUNCTION())) return CUDA_SUCCESS;
  if (phase == Phase::kForked) return CUDA_ERROR_NOT_INITIALIZED;
  static const CUresult result = [] {
    const Lock lock(driver().mutex);
    const std::uint64_t count = setting("STANDIN_DEVICES", 3);
    if (count > 8) fatal("STANDIN_DEVICES must be at most 8");
    driver().physical_devices = static_cast<int>(count);
    driver().device_memory = setting("STANDIN_MEMORY_MIB", 4096) << 20;
    for (const int physical : visible_devices(driver().physical_devices)) {
      Context& context = driver().contexts.emplace_back();
      context.ordinal = static_cast<int>(driver().contexts.size()) - 1;
      context.physical = physical;
    }
    if (driver().contexts.empty()) return CUDA_ERROR_NO_DEVICE;
    pthread_atfork(nullptr, nullptr, [] { phase = Phase::kForked; });
    phase = Phase::kReady;
    return CUDA_SUCCESS;
  }();
  return result;
}

CUresult cuDeviceGetCount(int* count) {
  return api([&](Lock&) { *count = static_cast<int>(driver().contexts.size()); });
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  return api([&](Lock&) { *device = context_of(ordinal).ordinal; });
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  return api([&](Lock&) {
    require(length > 0);
    std::snprintf(name, length, "stand-in %d", context_of(device).physical);
  });
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  return api([&](Lock&) { *uuid = uuid_of(context_of(device).physical); });
}

CUresult cuDeviceCanAccessPeer(int* result, CUdevice device, CUdevice peer) {
  return api([&](Lock&) { *result = can_access(context_of(device).physical, context_of(peer).physical); });
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* handle, CUdevice device) {
  return api([&](Lock&) {
    Context& context = context_of(device);
    if (context.references++ == 0) context.legacy = new_stream(context, false);
    *handle = handle_of(&context);
  });
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  return api([&](Lock& lock) {
    Context& context = context_of(device);
    require(context.references > 0, CUDA_ERROR_INVALID_CONTEXT);
    if (context.references == 1) await_device(lock, context);
    if (--context.references > 0) return;
    context.error = CUDA_SUCCESS;
    context.streams.clear();
    context.peers.clear();
    drop_streams_and_events(context);
    drop_memory(lock, context);
  });
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned int* flags, int* active) {
  return api([&](Lock&) {
    *active = context_of(device).references > 0;
    *flags = 0;
  });
}

CUresult cuCtxPushCurrent(CUcontext handle) {
  return api([&](Lock&) { push(context_of(handle)); });
}

CUresult cuCtxPopCurrent(CUcontext* handle) {
  return api([&](Lock&) {
    require(top() != nullptr, CUDA_ERROR_INVALID_CONTEXT);
    if (handle != nullptr) *handle = handle_of(top());
    --stack.depth;
  });
}

CUresult cuCtxSetCurrent(CUcontext handle) {
  return api([&](Lock&) {
    if (stack.depth > 0) --stack.depth;
    if (handle != nullptr) push(context_of(handle));
  });
}

CUresult cuCtxGetCurrent(CUcontext* handle) {
  return api([&](Lock&) { *handle = handle_of(top()); });
}

CUresult cuCtxGetDevice(CUdevice* device) {
  return api([&](Lock&) {
    require(top() != nullptr, CUDA_ERROR_INVALID_CONTEXT);
    *device = top()->ordinal;
  });
}

CUresult cuCtxGetStreamPriorityRange(int* least, int* greatest) {
  return api([&](Lock&) {
    current_context();
    if (least != nullptr) *least = 0;
    if (greatest != nullptr) *greatest = -5;
  });
}

CUresult cuCtxEnablePeerAccess(CUcontext handle, unsigned int flags) {
  return api([&](Lock&) {
    Context& context = current_context();
    const Context& peer = context_of(handle);
    require(flags == 0);
    require(&peer != &context && peer.references > 0, CUDA_ERROR_INVALID_CONTEXT);
    require(can_access(context.physical, peer.physical), CUDA_ERROR_PEER_ACCESS_UNSUPPORTED);
    require(std::count(context.peers.begin(), context.peers.end(), &peer) == 0,
            CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED);
    context.peers.push_back(&peer);
  });
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  return api([&](Lock& lock) {
    Context& context = current_context();
    ++driver().counters.synchronizations;
    await_device(lock, context);
    healthy(context);
  });
}

void standin_counters(StandinCounters* counters) {
  const Lock lock(driver().mutex);
  *counters = driver().counters;
}

void standin_capture(int on) { capturing = on != 0; }

void standin_fail_device(int ordinal) {
  const Lock lock(driver().mutex);
  if (ordinal < 0 || ordinal >= static_cast<int>(driver().contexts.size())) {
    fatal("standin_fail_device needs cuInit and a visible device");
  }
  driver().contexts[ordinal].error = CUDA_ERROR_ILLEGAL_ADDRESS;
  driver().progress.notify_all();
}
