#pragma once

#include "interpreter.h"
#include "operators.h"
#include "tensorway/callback.h"
#include "tensorway/rpc/agent.h"

// Both ends of a call: from a Python callable to a request, and from the response to a value or an exception.

namespace tensorway::python {

struct Request {
  rpc::Message message;
  ResultStyle style{};
};

/// Under the GIL. Takes the arguments of `rpc_sync`.
Request make_request(py::handle function, py::handle args, py::handle kwargs);

/// Whether `response_value` would raise what the function raised. Needs no GIL.
bool response_failed(const rpc::Message& response);

/// Under the GIL.
py::object response_value(const rpc::Message& response, ResultStyle style);

/// Under the GIL. The response that raises what a callback of `then` raised, which `passed_on` says may
/// be the error of its future.
rpc::Message callback_failure(const py::error_already_set& error, bool passed_on);

/// Runs what may call Python code. Afterwards the thread is as before, grad mode and all.
void run_on_agent_thread(const Callback<void()>& body);
/// The same for a handler or callback, under the GIL.
void run_user_code(const Callback<void()>& body);

/// Makes the agent run Python functions and operators for its peers.
void serve_calls(rpc::Agent& agent, std::string worker_name);

void bind_calls(py::module_& module);

}  // namespace tensorway::python
