#pragma once

#include "interpreter.h"
#include "tensorway/rpc/agent.h"

// The reading end of `rpc_stream`. All under the GIL.

namespace tensorway::python {

py::object make_stream(rpc::PendingCall call, rpc::Agent agent);

/// A future without a value, with as many methods as `in_event_loop` needs. None if `future` is not valid.
py::object to_signal(Future<void> future);

void bind_stream(py::module_& module);

}  // namespace tensorway::python
