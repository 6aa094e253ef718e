#pragma once

#include "../interpreter.h"
#include "tensorway/buffer.h"

namespace tensorway::python {

/// The number of a GPU, or none for the CPU.
using Gpu = std::optional<std::uint8_t>;

inline Device cuda_or_cpu(Gpu gpu) { return gpu ? Device{DeviceType::kCuda, *gpu} : Device(); }

/// Python has addresses and the handles of streams as numbers.
template <typename T = void>
T* pointer_at(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);  // NOLINT(performance-no-int-to-ptr)
}

/// A reference that any thread may drop without waiting for the GIL. Made under the GIL.
std::shared_ptr<void> owner_of(py::handle object);

/// Drops the references that threads without the GIL have released. Under the GIL.
void run_deferred_decrefs();

/// `Buffer`, and its conversions from and to DLPack or the buffer protocol.
void bind_memory(py::module_& module);

}  // namespace tensorway::python
