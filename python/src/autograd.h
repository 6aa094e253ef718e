#pragma once

#include "interpreter.h"

namespace tensorway::python {

void bind_autograd(py::module_& module);

}  // namespace tensorway::python
