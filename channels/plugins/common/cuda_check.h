#pragma once

#include <cuda.h>

#include <string>

#include "tensorway/error.h"

namespace tensorway::cuda {

/// Throws `Overloaded` if memory has run out, and `InvalidArgument` for any other failure.
inline void check(CUresult result, const char* call) {
  if (result == CUDA_SUCCESS) return;
  const char* words = nullptr;
  cuGetErrorString(result, &words);
  Error(result == CUDA_ERROR_OUT_OF_MEMORY ? ErrorKind::kOverloaded : ErrorKind::kInvalidArgument,
        std::string(call) + " failed with CUDA error " + std::to_string(result) + ": " +
            (words != nullptr ? words : "unknown"))
      .raise();
}

inline CUdeviceptr address_of(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

inline std::byte* pointer_to(CUdeviceptr address) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's pointers are integers
  return reinterpret_cast<std::byte*>(address);
}

}  // namespace tensorway::cuda
