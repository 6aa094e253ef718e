#pragma once

#include <cstddef>

#include "interpreter.h"
#include "tensorway/torch/detail/parcel.h"

// Python values as messages: a pickle in the payload, and the tensors and references beside it. All under the
// GIL.

namespace tensorway::python {

/// Appends `value` to the payload of a parcel that has no tensors or references yet.
void dump(py::handle value, rpc::detail::Parcel& parcel);

/// The value that `dump` appended to a payload of `offset` bytes.
py::object load(const rpc::detail::Opened& message, std::size_t offset = 0);

void bind_pickling(py::module_& module);

}  // namespace tensorway::python
