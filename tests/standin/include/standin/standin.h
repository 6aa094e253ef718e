#pragma once

#include <dlfcn.h>

#include <cstddef>
#include <cstdint>

/// What the stand-in for libcuda.so.1 offers beyond the driver API. Any thread may call these, a host
/// function too. The real driver has none of them, so tests look them up with STANDIN_FIND and skip if that
/// gives null.
extern "C" {

/// Totals of this process since it started.
struct StandinCounters {
  /// cuStreamSynchronize, cuEventSynchronize, cuCtxSynchronize, and the last close of a mapping.
  std::uint64_t synchronizations;
  /// Copies that held their caller up: cuMemcpy, and those with pageable host memory.
  std::uint64_t blocking_copies;
  /// Of device and pinned memory alike. Frees in stream order synchronise nothing, and are left out.
  std::uint64_t allocations, frees;
  /// Calls that succeeded, whether or not they changed a mapping.
  std::uint64_t ipc_exports, ipc_opens, ipc_closes;
  std::uint64_t events_created, events_destroyed;
  /// Counted when the copy is enqueued.
  std::uint64_t device_to_device_bytes, host_to_device_bytes, device_to_host_bytes;
  /// A batch counts once.
  std::uint64_t copy_calls;
};

void standin_counters(StandinCounters* counters);

/// Where the host finds `size` bytes of device memory, with no regard to any stream: for the inside of a fake
/// kernel. Any other pointer comes back as it is. Aborts if the memory has been freed or is too short.
void* standin_host_address(const void* pointer, std::size_t size);

/// As cuLaunchHostFunc, but STANDIN_SERIAL_HOST_FUNCTIONS does not apply. Gives a CUresult.
int standin_launch_kernel(void* stream, void (*kernel)(void*), void* argument);

/// As if another thread began or ended a graph capture in the global mode: meanwhile, queries, allocations
/// and frees fail on threads that have not chosen the relaxed mode.
void standin_capture(int on);

/// As if a kernel had faulted: the device's queued work is dropped, and from now on every call that concerns
/// its context gives CUDA_ERROR_ILLEGAL_ADDRESS, in this process.
void standin_fail_device(int ordinal);
}

namespace standin {

/// A function of the libcuda.so.1 that this process uses or would use. Null if either is missing.
inline void* find(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return library != nullptr ? dlsym(library, name) : nullptr;
}

}  // namespace standin

// Two steps, so that cuda.h's renames apply: STANDIN_FIND(cuMemGetInfo) finds cuMemGetInfo_v2.
#define STANDIN_FIND_EXPANDED(name) reinterpret_cast<decltype(&(name))>(::standin::find(#name))
#define STANDIN_FIND(name) STANDIN_FIND_EXPANDED(name)
