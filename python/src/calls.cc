#include "calls.h"

#include "pickling.h"
#include "rref.h"
#include "tensorway/torch/detail/thread_state.h"

// A PYTHON_CALL holds the pickled (function, args, kwargs). A string in place of the function names a method
// of the value of the message's last reference. A PYTHON_RET holds `kReturned` and the pickled
// result, or `kRaised` and the arguments for `unpack_error`.

namespace tensorway::python {
namespace {

using rpc::detail::kReturned;
using rpc::detail::UnencodedMessage;

constexpr char kRaised = 1;

/// Python objects that the package installs on import. They are never freed.
struct CallHooks {
  py::handle find_operator;
  py::handle python_fallback;
  py::handle with_values;
  py::handle describe;
  py::handle pack_error;
  py::handle unpack_error;
} call_hooks;

[[noreturn]] void wrong_type(const char* expected, py::handle given) {
  throw py::type_error(std::string(expected) + ", not " + Py_TYPE(given.ptr())->tp_name);
}

py::tuple positional_arguments(py::handle args) {
  if (args.is_none()) return py::tuple();
  if (!PyTuple_Check(args.ptr()) && !PyList_Check(args.ptr())) {
    wrong_type("args must be a tuple, such as (x,), or a list", args);
  }
  return checked(PySequence_Tuple(args.ptr()));
}

py::object keyword_arguments(py::handle kwargs) {
  if (kwargs.is_none()) return {};
  if (!PyDict_Check(kwargs.ptr()) && !py::hasattr(kwargs, "keys"))
    wrong_type("kwargs must be a dict", kwargs);
  return py::dict(py::reinterpret_borrow<py::object>(kwargs));
}

/// The `RRef` of an (`RRef`, method name) pair. Null for any other object.
const rpc::RRef* target_of_method(py::handle function) {
  const bool is_pair = PyTuple_CheckExact(function.ptr()) && PyTuple_GET_SIZE(function.ptr()) == 2;
  return is_pair ? as_rref(PyTuple_GET_ITEM(function.ptr(), 0)) : nullptr;
}

UnencodedMessage python_call(py::handle callable, const py::tuple& positional, const py::object& keywords) {
  UnencodedMessage request{.type = rpc::MessageType::PYTHON_CALL};
  dump(py::make_tuple(callable, positional, keywords ? keywords : py::none()), request);
  return request;
}

/// The text of `name`, which is quick to get, or else `profile_label(function)`.
std::string name_or_label(py::handle name, py::handle function) {
  Py_ssize_t size = 0;
  if (const char* text = PyUnicode_AsUTF8AndSize(name.ptr(), &size))
    return {text, static_cast<std::size_t>(size)};
  PyErr_Clear();
  return profile_label(function);
}

}  // namespace

Request make_request(py::handle function, py::handle args, py::handle kwargs, std::size_t max_nesting,
                     Runs runs) {
  const py::tuple positional = positional_arguments(args);
  const py::object keywords = keyword_arguments(kwargs);
  const ResultStyle plain{.max_nesting = max_nesting};
  if (PyFunction_Check(function.ptr())) {
    return {python_call(function, positional, keywords), plain,
            name_or_label(reinterpret_cast<PyFunctionObject*>(function.ptr())->func_qualname, function)};
  }
  if (const rpc::RRef* target = target_of_method(function)) {
    const py::handle name = PyTuple_GET_ITEM(function.ptr(), 1);
    Request request{python_call(py::str(name), positional, keywords), plain, name_or_label(name, function),
                    /*is_method=*/true};
    request.unencoded.references.push_back(rpc::detail::RRefAccess::reference(*target));
    return request;
  }

  auto callable = py::reinterpret_borrow<py::object>(function);
  if (const py::object target = call(call_hooks.find_operator, {function}); !target.is_none()) {
    OperatorRequest request = operator_request(target, positional, keywords, max_nesting);
    if (request.unencoded && runs != Runs::kInPython &&
        !(runs == Runs::kForRRef && request.style.changes_result())) {
      return {std::move(*request.unencoded), request.style,
              name_or_label(PyTuple_GET_ITEM(target.ptr(), 0), function)};
    }
    callable = call(call_hooks.python_fallback, {function, py::bool_(request.mismatch)});
  } else if (PyCallable_Check(function.ptr()) == 0) {
    wrong_type("func must be callable or name an operator", function);
  }
  UnencodedMessage request = python_call(callable, positional, keywords);
  if (!request.references.empty()) {
    const py::object resolving = call(call_hooks.with_values, {function, callable});
    if (!resolving.is(callable)) request = python_call(resolving, positional, keywords);
  }
  return {std::move(request), plain, profile_label(function)};
}

rpc::detail::CallDetails Request::details() const {
  return is_method ? rpc::detail::details_of_call_to(unencoded.references.back(), function)
                   : rpc::detail::CallDetails{function};
}

std::string profile_label(py::handle function) {
  const Gil gil;
  return py::bytes(call(call_hooks.describe, {function}));
}

py::object response_value(rpc::detail::DecodedMessage response, ResultStyle style) {
  if (response.type == rpc::MessageType::EXCEPTION) throw RemoteError(std::string(response.payload));
  if (response.type != rpc::MessageType::PYTHON_RET) return operator_result(std::move(response), style);
  py::object value = load(response, 1);
  if (response.payload.starts_with(kReturned)) return value;
  const py::object error = call(call_hooks.unpack_error, {value});
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  throw py::error_already_set();
}

UnencodedMessage python_result(py::handle value, bool in_place, bool for_rref) {
  UnencodedMessage response{.type = rpc::MessageType::PYTHON_RET, .payload = {kReturned}};
  dump(value, response, in_place ? Arrays::kAllAsTensors : Arrays::kLargeAsTensors,
       /*honour_borrowed=*/!for_rref);
  return response;
}

UnencodedMessage python_failure(const py::error_already_set& error, std::string_view worker,
                                const char* stage) {
  if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
  try {
    UnencodedMessage response{.type = rpc::MessageType::PYTHON_RET, .payload = {kRaised}};
    dump(call(call_hooks.pack_error, {error.value(), py::str(worker), py::str(stage)}), response);
    return response;
  } catch (const std::exception&) {
    // The first error matters more than this one.
    return {.payload = error.what()};
  }
}

void wait_for_room(const Future<void>& room) { room.wait(signal_check()); }

void run_on_agent_thread(const Callback<void()>& body) {
  const AgentThreadScope scope;
  const rpc::detail::FreshThreadState thread_state;
  body();
}

void run_user_code(const Callback<void()>& body) {
  const UserCodeScope scope;
  run_on_agent_thread([&body] { body(); });
}

void bind_calls(py::module_& module) {
  module.def("install_operators", [](py::function find_operator, py::function python_fallback,
                                     py::function with_values, py::function describe) {
    call_hooks.find_operator = find_operator.release();
    call_hooks.python_fallback = python_fallback.release();
    call_hooks.with_values = with_values.release();
    call_hooks.describe = describe.release();
  });
  module.def("install_errors", [](py::function pack_error, py::function unpack_error) {
    call_hooks.pack_error = pack_error.release();
    call_hooks.unpack_error = unpack_error.release();
  });
}

}  // namespace tensorway::python
