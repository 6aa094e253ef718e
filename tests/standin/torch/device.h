#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include "tensorway/device.h"

// A PrivateUse1 device for torch, whose memory and streams are the stand-in driver's.

namespace standin {

constexpr c10::DeviceType kType = c10::DeviceType::PrivateUse1;

tensorway::DeviceDriver& driver();

inline tensorway::Device own(c10::Device device) {
  return {tensorway::DeviceType::kCuda, static_cast<std::uint8_t>(device.index())};
}
inline tensorway::Stream own(c10::Stream stream) { return {reinterpret_cast<void*>(stream.id())}; }

/// Of the calling thread.
c10::Device current_device();
c10::Stream current_stream(c10::Device device);

void synchronize(c10::Stream stream);

/// As `Tensor.record_stream`, which ignores memory that the allocator did not hand out.
void record_stream(const c10::DataPtr& memory, c10::Stream stream);
void empty_cache();

}  // namespace standin
