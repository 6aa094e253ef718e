#pragma once

#include "../interpreter.h"

namespace tensorway::python {

/// Tells autograd that those of the `Buffer`s that are tensors are written. Under the GIL.
void note_writes(const py::list& buffers);

/// Buffers that hold the memory of a torch tensor, with whichever release of torch is loaded.
void bind_torch_storage(py::module_& module);

}  // namespace tensorway::python
