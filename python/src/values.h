#pragma once

#include <ATen/core/ivalue.h>

#include <optional>

#include "interpreter.h"
#include "tensorway/rpc/streams.h"

// Converts between Python values and `IValue`s. All under the GIL.

namespace tensorway::python {

/// Empty if `value` is or contains a type that `rpc::Argument` does not allow. `exact` also refuses
/// subclasses, which may mean something else to a local call.
std::optional<c10::IValue> to_ivalue(py::handle value, bool exact, std::size_t depth = 0);

/// As `to_ivalue` with subclasses allowed, but throws `InvalidArgument` where that is empty.
c10::IValue require_ivalue(py::handle value);

/// Converts the `out` of a call. Parts that hold no tensor, such as a module's extra state, become None.
c10::IValue targets_from_python(py::handle out, std::size_t depth = 0);

py::object to_python(const c10::IValue& value, bool lists_as_tuples = false);

/// Records the device work behind the tensors in `value`, so that a user on other streams can wait for it.
/// The streams on which `value` was made must be current.
rpc::Streams::Handover make_handover(const std::shared_ptr<rpc::Streams>& streams, py::handle value);

void bind_values(py::module_& module);

}  // namespace tensorway::python
