#pragma once

#include "interpreter.h"

namespace tensorway::python {

void bind_profiling(py::module_& module);

}  // namespace tensorway::python
