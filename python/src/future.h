#pragma once

#include "calls.h"

namespace tensorway::python {

/// The `torch.Future` of a call. Under the GIL.
py::object make_future(const rpc::PendingCall& call, ResultStyle style, rpc::Agent agent);

void bind_future(py::module_& module);

}  // namespace tensorway::python
