#pragma once

#include <ATen/core/ivalue.h>

#include <optional>

#include "interpreter.h"
#include "tensorway/rpc/streams.h"

// Python values as `IValue`s, and on streams. All under the GIL.

namespace tensorway::python {

/// Empty if it is, or holds, anything else than `Argument` lists. `exact` refuses subclasses, which may mean
/// something else to a local call.
std::optional<c10::IValue> to_ivalue(py::handle value, bool exact, std::size_t depth = 0);

/// Throws `InvalidArgument` instead.
c10::IValue require_ivalue(py::handle value);

/// The `out` of a call. Parts that hold no tensor, such as a module's extra state, become None.
c10::IValue targets_from_python(py::handle out, std::size_t depth = 0);

py::object to_python(const c10::IValue& value, bool lists_as_tuples = false);

/// With the streams current on which `value` was made.
rpc::Streams::Handover make_handover(const std::shared_ptr<rpc::Streams>& streams, py::handle value);

void bind_values(py::module_& module);

}  // namespace tensorway::python
