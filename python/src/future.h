#pragma once

#include "calls.h"

namespace tensorway::python {

/// The `torch.Future` of a call. Under the GIL.
py::object make_future(Operation<rpc::Message> operation, ResultStyle style,
                       std::shared_ptr<rpc::Streams> streams);

void bind_future(py::module_& module);

}  // namespace tensorway::python
