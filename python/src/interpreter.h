#pragma once

#include <pybind11/pybind11.h>

#include <cmath>
#include <initializer_list>

#include "interpreter_state.h"
#include "tensorway/future.h"

// Running Python on tensorway's threads, and waiting on Python's. Every extension includes this.

namespace tensorway::python {

namespace py = pybind11;

/// The state that `_core` owns. Each extension has its own copy of this pointer.
inline InterpreterState* interpreter = nullptr;

/// Sets `interpreter`. Every extension but `_core` calls this first when it is imported.
inline void import_interpreter() {
  interpreter = static_cast<InterpreterState*>(PyCapsule_Import(kInterpreterCapsule, 0));
  if (interpreter == nullptr) throw py::error_already_set();
}

/// Holds the GIL, on any thread. A thread that Python did not start keeps its thread state until it ends.
class Gil {
 public:
  Gil() : state_(interpreter->acquire_gil()) {}
  Gil(const Gil&) = delete;
  Gil& operator=(const Gil&) = delete;
  ~Gil() { PyGILState_Release(state_); }

 private:
  PyGILState_STATE state_;
};

/// Releases the GIL, which the thread must hold.
class NoGil {
 public:
  NoGil() : state_(PyEval_SaveThread()) {}
  NoGil(const NoGil&) = delete;
  NoGil& operator=(const NoGil&) = delete;
  ~NoGil() {
    park_if_unwound([this] {
      PyEval_RestoreThread(state_);
      return true;
    });
  }

 private:
  PyThreadState* state_;
};

/// A reference to a Python object that may be moved and dropped without the GIL.
class GilSafeObject {
 public:
  GilSafeObject() = default;
  explicit GilSafeObject(py::object object) : object_(std::move(object)) {}
  GilSafeObject(GilSafeObject&& other) noexcept = default;
  GilSafeObject& operator=(GilSafeObject&& other) = delete;
  ~GilSafeObject() {
    if (!object_) return;
    const Gil gil;
    object_.release().dec_ref();
  }

  /// Under the GIL.
  py::object& get() { return object_; }

 private:
  py::object object_;
};

/// Marks one of tensorway's threads while Python code may run on it. Needs no GIL.
class AgentThreadScope {
 public:
  AgentThreadScope() { interpreter->enter_agent_thread(); }
  AgentThreadScope(const AgentThreadScope&) = delete;
  AgentThreadScope& operator=(const AgentThreadScope&) = delete;
  ~AgentThreadScope() { interpreter->leave_agent_thread(); }
};

/// The owner of a new reference from the C API. Throws the pending error if it is null.
inline py::object checked(PyObject* reference) {
  if (reference == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(reference);
}

/// Holds the GIL around a handler or callback. Afterwards it clears what that left in `contextvars`,
/// `threading.local`, `sys.settrace` and `sys.setprofile`, so that the next one on the thread starts clean.
class UserCodeScope {
 public:
  UserCodeScope() : context_(checked(PyContext_New())) {
    if (PyContext_Enter(context_.ptr()) != 0) throw py::error_already_set();
    hooks_ = interpreter->enter_user_code();
  }
  UserCodeScope(const UserCodeScope&) = delete;
  UserCodeScope& operator=(const UserCodeScope&) = delete;
  ~UserCodeScope() {
    if (PyContext_Exit(context_.ptr()) != 0) PyErr_Clear();
    interpreter->leave_user_code(hooks_);
  }

 private:
  AgentThreadScope thread_;
  Gil gil_;
  py::object context_;
  TraceHooks hooks_;
};

/// The same clean-up around torch's own code, which takes the GIL itself if it runs Python. Needs no GIL.
class TorchCodeScope {
 public:
  TorchCodeScope() : hooks_(interpreter->enter_user_code()) {}
  TorchCodeScope(const TorchCodeScope&) = delete;
  TorchCodeScope& operator=(const TorchCodeScope&) = delete;
  ~TorchCodeScope() { interpreter->leave_user_code(hooks_); }

 private:
  TraceHooks hooks_;
};

/// Calls Python code that may release the GIL. `kwargs` is a dict or null.
inline py::object call(py::handle function, const py::tuple& args, py::handle kwargs) {
  return checked(park_if_unwound([&] { return PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()); }));
}

inline py::object call(py::handle function, std::initializer_list<py::handle> args = {}) {
  static_assert(sizeof(py::handle) == sizeof(void*));
  const auto* first = reinterpret_cast<PyObject* const*>(args.begin());
  return checked(
      park_if_unwound([&] { return PyObject_Vectorcall(function.ptr(), first, args.size(), nullptr); }));
}

/// What a wait on this thread should run: Python's signal handlers on the main thread, else nothing.
inline InterruptCheck signal_check() {
  if (!interpreter->is_main_thread()) return nullptr;
  return [] {
    const Gil gil;
    if (PyErr_CheckSignals() != 0) throw py::error_already_set();
  };
}

/// Converts a time-out in seconds. None, or 1e9 and more, is no limit; 0 or less is not to wait.
inline Timeout timeout_from_seconds(std::optional<double> seconds) {
  // Longer ones would overflow the clock.
  constexpr double kForEver = 1e9;
  if (!seconds || *seconds >= kForEver) return std::nullopt;
  if (std::isnan(*seconds)) throw InvalidArgument("a timeout is a number of seconds, or None");
  return std::chrono::round<Clock::duration>(std::chrono::duration<double>(std::max(*seconds, 0.0)));
}

/// Releases the GIL, waits, and returns `done()`. Ctrl-C interrupts the wait.
template <typename T>
bool wait_without_gil(const Future<T>& future, std::optional<double> seconds) {
  const Timeout limit = timeout_from_seconds(seconds);
  if (future.done()) return true;
  const InterruptCheck check = signal_check();
  const NoGil no_gil;
  if (!limit) future.wait(check);
  return future.wait_for(limit.value_or(Clock::duration()), check);
}

}  // namespace tensorway::python
