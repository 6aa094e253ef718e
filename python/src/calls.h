#pragma once

#include "interpreter.h"
#include "operators.h"
#include "tensorway/callback.h"
#include "tensorway/torch/detail/calls.h"

// From a Python callable to a request, and from the response to a value or an exception. All under the GIL,
// unless it says otherwise.

namespace tensorway::python {

struct Request {
  rpc::detail::UnencodedMessage unencoded;
  ResultStyle style{};
  /// For the status.
  std::string function{};
  /// Whether it calls a method of its last reference's value.
  bool is_method = false;

  /// They point into this request, and do not depend on `unencoded` once they are made.
  [[nodiscard]] rpc::detail::CallDetails details() const;
};

/// How the callee runs a function.
enum class Runs : std::uint8_t {
  /// An operator goes by name, and runs in C++.
  kAnywhere,
  /// The same for `remote`. Its result stays on the callee, so no `ResultStyle` can be applied to it.
  kForRRef,
  kInPython,
};

/// Takes the arguments of `rpc_sync`. `function` may also be an `RRef` and a name, for a method of its value.
Request make_request(py::handle function, py::handle args, py::handle kwargs, std::size_t max_nesting,
                     Runs runs = Runs::kAnywhere);

/// The name of a function in a profile. Takes the GIL itself.
std::string profile_label(py::handle function);

/// Returns the response's value, or raises its exception.
py::object response_value(rpc::detail::DecodedMessage response, ResultStyle style);

/// The response that returns `value`. `in_place` says that the caller gave `out`. `for_rref` says that it is
/// an RRef's value, for which `borrowed` is ignored: that promise ended with the call that made the value.
rpc::detail::UnencodedMessage python_result(py::handle value, bool in_place, bool for_rref);
/// The response that raises `error`. `stage` is "load", "call" or "callback". Unless `worker` is empty, the
/// error is also logged under that name.
rpc::detail::UnencodedMessage python_failure(const py::error_already_set& error, std::string_view worker,
                                             const char* stage);

/// For `SendOptions::wait_for_room`: a wait that Ctrl-C interrupts. The caller has released the GIL.
void wait_for_room(const Future<void>& room);

inline std::size_t max_nesting_of(const rpc::RRef& rref) {
  return rpc::detail::RRefAccess::reference(rref).agent().config().max_nesting;
}

/// Runs `body`, which may call Python, and then restores torch's thread-local state, such as the grad mode.
/// Needs no GIL.
void run_on_agent_thread(const Callback<void()>& body);
/// The same for a handler or callback, for which it takes the GIL.
void run_user_code(const Callback<void()>& body);

void bind_calls(py::module_& module);

}  // namespace tensorway::python
