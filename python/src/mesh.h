#pragma once

#include "interpreter.h"

namespace tensorway::python {

/// Binds `NDSlice` and the worker's side, and then calls `bind_mesh_controller`.
void bind_mesh(py::module_& module);
void bind_mesh_controller(py::module_& module);

}  // namespace tensorway::python
