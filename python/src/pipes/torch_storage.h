#pragma once

#include "../interpreter.h"

namespace tensorway::python {

/// Bumps autograd's version counter of each `Buffer` that is a torch tensor. Under the GIL.
void note_writes(const py::list& buffers);

/// Buffers that hold the memory of a torch tensor, with whichever release of torch is loaded.
void bind_torch_storage(py::module_& module);

}  // namespace tensorway::python
