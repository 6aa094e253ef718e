#pragma once

#include "interpreter.h"
#include "operators.h"
#include "tensorway/callback.h"
#include "tensorway/torch/detail/calls.h"

// From a Python callable to a request, and from the response to a value or an exception. All under the GIL,
// unless it says otherwise.

namespace tensorway::python {

struct Request {
  rpc::detail::Parcel parcel;
  ResultStyle style{};
};

/// Takes the arguments of `rpc_sync`. `function` may also be an `RRef` and a name, for a method of its value.
/// `kept` is for `remote`, whose result must need no style.
Request make_request(py::handle function, py::handle args, py::handle kwargs, std::size_t max_nesting,
                     bool kept = false);

/// What a profile calls a function. Takes the GIL itself.
std::string profile_label(py::handle function);

py::object response_value(rpc::detail::Opened response, ResultStyle style);

/// `in_place` if the caller has targets for it. A value that is `kept` has outlasted any promise of
/// `borrowed`.
rpc::detail::Parcel python_result(py::handle value, bool in_place, bool kept);
/// The response that raises `error`. `stage` is as for `_exceptions._pack`; a `worker` that is named logs it.
rpc::detail::Parcel python_failure(const py::error_already_set& error, std::string_view worker,
                                   const char* stage);

/// For `SendOptions`, on a thread that has let go of the GIL.
void wait_for_room(const Future<void>& room);

inline std::size_t max_nesting_of(const rpc::RRef& rref) {
  return rpc::detail::RRefAccess::reference(rref).agent().config().max_nesting;
}

/// Runs what may call Python code, and needs no GIL. Afterwards the thread is as before, grad mode and all.
void run_on_agent_thread(const Callback<void()>& body);
/// The same for a handler or callback, for which it takes the GIL.
void run_user_code(const Callback<void()>& body);

void bind_calls(py::module_& module);

}  // namespace tensorway::python
