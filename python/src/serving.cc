#include "serving.h"

#include <torch/csrc/autograd/python_variable.h>

#include <torch/csrc/Exceptions.h>

#include "autograd.h"
#include "calls.h"
#include "host_buffers.h"
#include "pickling.h"
#include "resumable.h"
#include "rref.h"
#include "values.h"

namespace tensorway::python {
namespace {

using rpc::detail::Reply;
using Role = rpc::detail::CallDetails::Role;

/// Python objects that the package installs on import. They are never freed.
struct ServingHooks {
  py::handle async_mark;
  py::handle follow_future;
  py::handle call_by_name;
  py::handle constructor_of;
} serving_hooks;

bool has_async_mark(py::handle function) {
  // A bound method would raise an `AttributeError` just to say no, which is slow.
  PyObject* const plain =
      PyMethod_Check(function.ptr()) ? PyMethod_GET_FUNCTION(function.ptr()) : function.ptr();
  return PyObject_HasAttr(plain, serving_hooks.async_mark.ptr()) != 0;
}

/// What a caller would get of `value` now. A value that cannot be sent stays as it is. The copies of tensors
/// pass their gradients on to the originals.
py::object copy_as_if_sent(py::object value) {
  rpc::detail::UnencodedMessage message;
  try {
    dump(value, message, Arrays::kInPickle, /*honour_borrowed=*/false);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    return value;
  }
  const c10::AutoGradMode with_gradients(true);
  for (at::Tensor& tensor : message.tensors) tensor = tensor.clone();
  return load(message.as_decoded());
}

/// One call of a Python function, on the callee. Owned by the thread that runs it. The answer is made under
/// the GIL; call `deliver` after releasing the GIL where possible.
class Invocation {
 public:
  Invocation(Reply& reply, bool by_name) : reply_(reply), by_name_(by_name) {}

  /// Makes the answer from what `body` returns or raises. A null result means that the answer comes later.
  void answer_with(c10::function_ref<py::object()> body) {
    try {
      if (py::object result = body()) succeed(std::move(result));
    } catch (const py::error_already_set& error) {
      fail(error);
    }
  }

  /// Unpickles the (function, args, kwargs) of a `PYTHON_CALL`, and runs it. For use in `answer_with`.
  py::object load_and_run(const rpc::detail::DecodedMessage& request) {
    arguments_ = request.tensors;
    stage_ = "load";
    const auto invocation = py::tuple(load(request));
    stage_ = "call";
    if (reply_.role() == Role::kConstructor)
      return run(call(serving_hooks.constructor_of, {invocation[0]}), invocation);
    if (!PyUnicode_CheckExact(invocation[0].ptr())) return run(invocation[0], invocation);
    if (request.references.empty()) throw InvalidMessage("malformed message: a reference is missing");
    return run_method(rpc::detail::RRefAccess::make(request.references.back()), invocation);
  }

  /// Looks a function up by name, and runs it. For use in `answer_with`.
  py::object find_and_run(const rpc::detail::NamedCall& named) {
    py::list args;
    py::dict kwargs;
    for (const rpc::Argument& argument : named.arguments) {
      py::object value = argument_to_python(argument);
      argument.keyword.empty() ? args.append(value) : void(kwargs[py::str(argument.keyword)] = value);
    }
    const py::object function = call(serving_hooks.call_by_name, {py::str(named.name)});
    return run(function, py::make_tuple(function, args, kwargs));
  }

  void deliver() {
    if (response_) reply_.send(std::move(*response_));
    if (outcome_) reply_.set_rref_value(std::move(outcome_));
  }

 private:
  /// Calls `function` with the arguments of `invocation`.
  py::object run(py::handle function, const py::tuple& invocation) {
    const py::object kwargs = invocation[2];
    py::object result =
        call(function, py::tuple(invocation[1]), kwargs.is_none() ? py::object() : py::dict(kwargs));
    if (reply_.streams()) {
      serve_stream(reply_, result);
    } else if (is_coroutine(result)) {
      serve_coroutine(reply_, result, by_name_);
    } else if (has_async_mark(function)) {
      answer_when_done(result);
    } else {
      return result;
    }
    return {};
  }

  // NOLINTNEXTLINE(misc-no-recursion): once, on another thread
  py::object run_method(const rpc::RRef& target, const py::tuple& invocation) {
    const rpc::Reference& reference = rpc::detail::RRefAccess::reference(target);
    if (reference.value().done()) return run(py::getattr(local_value(target), invocation[0]), invocation);
    const rpc::Streams::Handover handover = make_handover(reply_.agent().streams(), invocation);
    reply_.resume_when_created(
        reference, [target, held = std::make_shared<GilSafeObject>(invocation), handover](Reply& reply) {
          handover.take();
          Invocation resumed(reply, /*by_name=*/false);
          run_user_code([&] {
            resumed.answer_with([&] { return resumed.run_method(target, std::exchange(held->get(), {})); });
          });
          resumed.deliver();
        });
    return {};
  }

  /// The callback runs on whichever thread completes the future, whose streams are then those of its value.
  void answer_when_done(py::handle future) {
    const auto moved_reply = std::make_shared<Reply>(std::move(reply_));
    const py::cpp_function on_done([moved_reply, by_name = by_name_](py::handle get_value) {
      answer(std::move(*moved_reply), by_name, [&] { return call(get_value); });
    });
    try {
      call(serving_hooks.follow_future, {future, on_done});
    } catch (const py::error_already_set&) {
      reply_ = std::move(*moved_reply);
      throw;
    }
  }

  void succeed(py::object result) {
    if (reply_.creates_rref()) {
      // The actor's next methods must not change it.
      if (reply_.role() == Role::kMethod) result = copy_as_if_sent(std::move(result));
      outcome_ = std::make_shared<PythonRRefValue>(std::move(result), reply_.agent().streams());
      return;
    }
    if (PyGen_Check(result.ptr()) || PyAsyncGen_CheckExact(result.ptr())) {
      py::set_error(PyExc_TypeError, "cannot pickle a generator; to get its items, call it with rpc_stream");
      throw py::error_already_set();
    }
    rpc::detail::UnencodedMessage response =
        by_name_ ? rpc::detail::write_result(require_ivalue(result), reply_.agent().config().max_nesting)
                 : python_result(result, reply_.in_place(), /*for_rref=*/false);
    // Drop our reference first: a tensor that only the response owns needs no snapshot. The arguments stay
    // alive until the snapshots are taken, because freeing a tensor releases the GIL.
    result = py::object();
    response.temporaries = arguments_;
    mark_unshared_arrays(response.tensors);
    response_ = reply_.make_response(std::move(response));
  }

  void fail(const py::error_already_set& error) {
    rpc::detail::UnencodedMessage failure = python_failure(error, reply_.agent().self().name, stage_);
    if (reply_.creates_rref()) {
      outcome_ = std::make_shared<PythonFailure>(std::move(failure), error.what());
      return;
    }
    try {
      if (!by_name_) response_ = reply_.make_response(std::move(failure));
    } catch (const InvalidArgument&) {
      // A field holds a tensor that cannot be sent. The first error matters more than this one.
    }
    if (!response_) response_ = rpc::Message::exception(error);
  }

  Reply& reply_;
  const bool by_name_;
  const char* stage_ = "call";
  std::span<const at::Tensor> arguments_;
  std::optional<rpc::Message> response_;
  std::shared_ptr<rpc::detail::RRefValue> outcome_;
};

std::vector<at::Tensor> find_tensors(const rpc::detail::DecodedMessage& result,
                                     std::span<const rpc::detail::Path> paths) {
  std::vector<at::Tensor> found;
  run_user_code([&] {
    const py::object whole = response_value(result, {});
    for (const rpc::detail::Path& path : paths) {
      py::object part = whole;
      for (const c10::IValue& key : path) {
        // A path must not lead into a tensor, although indexing one would give a tensor.
        PyObject* item = THPVariable_Check(part.ptr()) || is_numpy_array(part)
                             ? nullptr
                             : PyObject_GetItem(part.ptr(), to_python(key).ptr());
        PyErr_Clear();
        part = item != nullptr ? checked(item) : py::none();
      }
      found.push_back(tensor_behind(part));
    }
  });
  return found;
}

void run_backward_code(const Callback<void()>& body) {
  const TorchCodeScope scope;
  run_on_agent_thread([&body] {
    try {
      body();
    } catch (const python_error& error) {
      // Torch's engine has left the exception pending on this thread.
      const Gil gil;
      if (PyErr_Occurred() == nullptr) throw;
      throw RemoteError(std::string(error.what()) + "\n" + py::error_already_set().what());
    }
  });
}

}  // namespace

void answer(Reply&& reply, bool by_name, c10::function_ref<py::object()> get_result) {
  Invocation invocation(reply, by_name);
  try {
    invocation.answer_with(get_result);
    invocation.deliver();
  } catch (const std::exception& error) {
    reply.fail(error.what());
  }
}

std::shared_ptr<rpc::detail::Server> serve_calls(rpc::Agent& agent, Timeout timeout) {
  const auto python_call = [](rpc::detail::DecodedMessage request, Reply& reply) {
    Invocation invocation(reply, /*by_name=*/false);
    run_user_code([&] {
      invocation.answer_with([&] { return invocation.load_and_run(request); });
      // Under the GIL, since this also frees the tensors' Python objects.
      request.tensors.clear();
    });
    invocation.deliver();
  };
  const auto call_by_name = [](const rpc::detail::NamedCall& call, Reply& reply) {
    Invocation invocation(reply, /*by_name=*/true);
    run_user_code([&] { invocation.answer_with([&] { return invocation.find_and_run(call); }); });
    invocation.deliver();
  };
  return rpc::detail::Server::start(
      agent, timeout, {python_call, call_by_name, run_backward_code, find_tensors, ddp_parameters_behind});
}

void bind_serving(py::module_& module) {
  // The name that `torch.distributed.rpc` gives it, so that its decorator works too.
  serving_hooks.async_mark = checked(PyUnicode_InternFromString("_wrapped_async_rpc_function")).release();
  module.def("install_serving",
             [](py::function follow_future, py::function call_by_name, py::function constructor_of) {
               serving_hooks.follow_future = follow_future.release();
               serving_hooks.call_by_name = call_by_name.release();
               serving_hooks.constructor_of = constructor_of.release();
             });
}

}  // namespace tensorway::python
