#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <vector>

#include "tensorway/device.h"

namespace tensorway::rpc {

/// Torch's current streams and caching allocator, for `AgentOptions::runtime`. It lasts as long as the
/// process.
///
/// Torch's devices of this type stand for `DeviceType::kCuda` from now on, so their memory and streams must
/// be the CUDA driver's. Throws `InvalidArgument` if another type does already, or torch lacks this one.
DeviceRuntime& torch_runtime(c10::DeviceType type);

/// Throws as `torch_runtime` does, and for a device without an index.
Device device_of(c10::Device device);

/// The whole storages of those tensors that are on a device, for `Streams::use` and `Streams::Handover`.
std::vector<Buffer> device_memory_of(std::span<const at::Tensor> tensors);

namespace detail {

/// Converts a source or target of a device map. Unlike `device_of` it takes another worker's device, of a
/// type that this torch lacks.
Device device_in_map(c10::Device device);

/// A stream that nobody else gets, unlike those of torch's pool. It lasts as long as the process.
c10::Stream new_stream(c10::Device device);

/// Undoes `device_of` and `device_in_map`.
c10::Device torch_device(Device device);

}  // namespace detail
}  // namespace tensorway::rpc
