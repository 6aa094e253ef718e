#pragma once

#include "interpreter.h"
#include "tensorway/torch/detail/server.h"

namespace tensorway::python {

/// Makes the agent run Python functions and operators for its peers.
std::shared_ptr<rpc::detail::Server> serve_calls(rpc::Agent& agent, Timeout timeout);

void bind_serving(py::module_& module);

}  // namespace tensorway::python
