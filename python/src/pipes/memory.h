#pragma once

#include "../interpreter.h"
#include "tensorway/buffer.h"

namespace tensorway::python {

/// Drops the arrays that operations have let go on threads without the GIL. Under the GIL.
void drop_released();

/// `Buffer`, and the ways between that and DLPack or the buffer protocol.
void bind_memory(py::module_& module);

}  // namespace tensorway::python
