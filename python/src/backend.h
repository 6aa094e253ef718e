#pragma once

#include "interpreter.h"

namespace tensorway::python {

/// The agent of `tensorway.torch_backend`. After `Worker` is bound.
void bind_backend(py::module_& module);

}  // namespace tensorway::python
