#pragma once

#include <c10/core/Allocator.h>
#include <c10/core/Stream.h>

#include <cuda.h>

#include <cstdlib>
#include <functional>
#include <memory>

// A device for torch, whose memory and streams are the stand-in driver's. Like torch's CUDA
// device it knows nothing of tensorway, and calls the driver in the thread's own capture mode.

namespace standin {

/// With STANDIN_AS_CUDA it takes the place of torch's own CUDA device, for code that asks for that by name.
inline const c10::DeviceType kType =
    std::getenv("STANDIN_AS_CUDA") != nullptr ? c10::DeviceType::CUDA : c10::DeviceType::PrivateUse1;

int device_count();
void check(CUresult result);
/// Runs `action` in the device's primary context, which it makes if need be.
void with_device(c10::Device device, const std::function<void()>& action);
CUstream handle_of(c10::Stream stream);

/// The end of the work that a stream has now.
class Event {
 public:
  explicit Event(c10::Stream stream);
  Event(const Event&) = delete;
  Event& operator=(const Event&) = delete;
  ~Event();

  [[nodiscard]] bool done() const;
  void hold_back(c10::Stream stream) const;

 private:
  CUevent handle_ = nullptr;
};

/// Of the calling thread.
c10::Device current_device();
c10::Stream current_stream(c10::Device device);

void synchronize(c10::Stream stream);

/// As `Tensor.record_stream`, which ignores memory that the allocator did not hand out.
void record_stream(const c10::DataPtr& memory, c10::Stream stream);
void empty_cache();

}  // namespace standin
