#pragma once

#include "interpreter.h"
#include "tensorway/torch/detail/server.h"

namespace tensorway::python {

/// Answers with what `get_result` returns or raises. `by_name` says that the caller may be C++, so the answer
/// must be no pickle. Under the GIL.
void answer(rpc::detail::Reply&& reply, bool by_name, c10::function_ref<py::object()> get_result);

/// Makes the agent run Python functions and operators for its peers.
std::shared_ptr<rpc::detail::Server> serve_calls(rpc::Agent& agent, Timeout timeout);

void bind_serving(py::module_& module);

}  // namespace tensorway::python
