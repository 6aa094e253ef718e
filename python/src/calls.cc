#include "calls.h"

#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>

#include "pickling.h"
#include "tensorway/torch/operators.h"

// A PYTHON_CALL holds the pickled (function, args, kwargs). A PYTHON_RET holds one of these two bytes, and
// then the pickled result, or the arguments for `unpack_error`.

namespace tensorway::python {
namespace {

constexpr char kReturned = 0;
constexpr char kRaised = 1;

/// Set once on import, and never dropped.
struct CallHelpers {
  py::handle find_operator;
  py::handle python_fallback;
  py::handle pack_error;
  py::handle unpack_error;
} call_helpers;

rpc::Message python_response(char status, py::handle value) {
  rpc::Message response{.type = rpc::MessageType::PYTHON_RET, .payload = {status}};
  dump(value, response);
  return response;
}

rpc::Message failure(const py::error_already_set& error, std::string_view worker, const char* stage) {
  if (error.trace()) PyException_SetTraceback(error.value().ptr(), error.trace().ptr());
  try {
    return python_response(kRaised,
                           call(call_helpers.pack_error, {error.value(), py::str(worker), py::str(stage)}));
  } catch (const std::exception&) {
    // A field holds a tensor that cannot be sent, say. The first error matters more than this one.
    return rpc::Message::exception(error);
  }
}

rpc::Message run_function(const rpc::Message& request, std::string_view worker) {
  const char* stage = "load";
  try {
    const auto invocation = py::tuple(load(request));
    stage = "call";
    const py::object kwargs = invocation[2];
    const py::object result = call(py::object(invocation[0]), py::tuple(invocation[1]),
                                   kwargs.is_none() ? py::object() : py::dict(kwargs));
    return python_response(kReturned, result);
  } catch (const py::error_already_set& error) {
    return failure(error, worker, stage);
  }
}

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

}  // namespace

Request make_request(py::handle function, py::handle args, py::handle kwargs) {
  const py::tuple positional = positional_arguments(args);
  const py::object keywords = keyword_arguments(kwargs);
  auto callable = py::reinterpret_borrow<py::object>(function);
  if (!PyFunction_Check(function.ptr())) {
    if (const py::object target = call(call_helpers.find_operator, {function}); !target.is_none()) {
      OperatorRequest request = operator_request(target, positional, keywords);
      if (request.message) return {std::move(*request.message), request.style};
      callable = call(call_helpers.python_fallback, {function, py::bool_(request.mismatch)});
    } else if (PyCallable_Check(function.ptr()) == 0) {
      wrong_type("func must be callable or name an operator", function);
    }
  }
  Request request{.message = {.type = rpc::MessageType::PYTHON_CALL}};
  dump(py::make_tuple(callable, positional, keywords ? keywords : py::none()), request.message);
  return request;
}

bool response_failed(const rpc::Message& response) {
  if (response.type == rpc::MessageType::SCRIPT_RET) return rpc::operator_failed(response);
  return !response.payload.starts_with(kReturned);
}

py::object response_value(const rpc::Message& response, ResultStyle style) {
  if (response.type == rpc::MessageType::SCRIPT_RET) return operator_result(response, style);
  py::object value = load(response, 1);
  if (!response_failed(response)) return value;
  const py::object error = call(call_helpers.unpack_error, {value});
  PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
  throw py::error_already_set();
}

rpc::Message callback_failure(const py::error_already_set& error, bool passed_on) {
  return failure(error, {}, passed_on ? "call" : "callback");
}

void run_on_agent_thread(const Callback<void()>& body) {
  // MKL reads its number of threads from a setting of the calling thread.
  at::internal::lazy_init_num_threads();
  const AgentThread scope;
  struct TorchState {
    at::ThreadLocalState saved;
    ~TorchState() { at::ThreadLocalState::setThreadLocalState(saved); }
  } const torch_state;
  body();
}

void run_user_code(const Callback<void()>& body) {
  const UserCode scope;
  run_on_agent_thread([&body] { body(); });
}

void serve_calls(rpc::Agent& agent, std::string worker_name) {
  rpc::serve_operators(agent);
  agent.handle(
      rpc::MessageType::PYTHON_CALL,
      [name = std::move(worker_name)](const rpc::Message& request, const rpc::WorkerInfo& /*caller*/) {
        rpc::Message response;
        run_user_code([&] { response = run_function(request, name); });
        return response;
      });
}

void bind_calls(py::module_& module) {
  module.def("install_operators", [](py::function find_operator, py::function python_fallback) {
    call_helpers.find_operator = find_operator.release();
    call_helpers.python_fallback = python_fallback.release();
  });
  module.def("install_errors", [](py::function pack_error, py::function unpack_error) {
    call_helpers.pack_error = pack_error.release();
    call_helpers.unpack_error = unpack_error.release();
  });
}

}  // namespace tensorway::python
