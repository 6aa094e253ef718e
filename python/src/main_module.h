#pragma once

#include "interpreter.h"

// What `__main__` defines travels with a description of its code, which `_main_module.py` makes and compares.
// That is too slow for each call, so this caches the results until a definition changes. All under the GIL.

namespace tensorway::python {

/// For `reducer_override`. Null unless `object` is a function or class of `__main__` that pickle can name.
py::object reduce_main_definition(py::handle object);

void bind_main_module(py::module_& module);

}  // namespace tensorway::python
