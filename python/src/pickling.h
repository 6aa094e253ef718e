#pragma once

#include <cstddef>

#include "interpreter.h"
#include "tensorway/rpc/message.h"

// Python values as messages: a pickle in the payload, and the tensors beside it. All under the GIL.

namespace tensorway::python {

/// Appends `value` to the message's payload and attaches its tensors.
void dump(py::handle value, rpc::Message& message);

/// The value that `dump` appended to a payload of `offset` bytes.
py::object load(const rpc::Message& message, std::size_t offset = 0);

void bind_pickling(py::module_& module);

}  // namespace tensorway::python
