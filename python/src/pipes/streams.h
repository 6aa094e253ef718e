#pragma once

#include "../interpreter.h"
#include "tensorway/context.h"

namespace tensorway::python {

/// Allocates on a stream that has no other work, so the memory can be written at once.
Buffer allocate_on_gpu(const Context& context, std::size_t size, std::uint8_t gpu);

/// Streams that wait for the producers of arrays, and what else pipes ask of a GPU.
void bind_streams(py::module_& module);

}  // namespace tensorway::python
