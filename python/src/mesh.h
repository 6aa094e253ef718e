#pragma once

#include "interpreter.h"

namespace tensorway::python {

/// The workers' side, `NDSlice`, and the controller's.
void bind_mesh(py::module_& module);
void bind_mesh_controller(py::module_& module);

}  // namespace tensorway::python
