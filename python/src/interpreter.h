#pragma once

#include <pybind11/pybind11.h>

#include <initializer_list>

#include "tensorway/future.h"

// Crossing between Python's threads and the agent's.
//
// An interpreter that is exiting ends any other thread that asks for the GIL, by unwinding its stack. That
// would abort in a C++ frame, so everything here parks such a thread for good instead.

namespace tensorway::python {

namespace py = pybind11;

/// Holds the GIL, on any thread. A thread that Python did not start keeps its thread state until it ends.
class Gil {
 public:
  Gil();
  Gil(const Gil&) = delete;
  Gil& operator=(const Gil&) = delete;
  ~Gil();

 private:
  PyGILState_STATE state_;
};

/// Lets go of the GIL, which the thread holds.
class NoGil {
 public:
  NoGil();
  NoGil(const NoGil&) = delete;
  NoGil& operator=(const NoGil&) = delete;
  ~NoGil();

 private:
  PyThreadState* state_;
};

/// A reference that may be moved and dropped without the GIL.
class Held {
 public:
  Held() = default;
  explicit Held(py::object object) : object_(std::move(object)) {}
  Held(Held&& other) noexcept = default;
  Held& operator=(Held&& other) = delete;
  ~Held();

  /// Under the GIL.
  py::object& get() { return object_; }

 private:
  py::object object_;
};

/// Marks a thread of the agent's on which Python code may run. Needs no GIL.
class AgentThread {
 public:
  AgentThread();
  AgentThread(const AgentThread&) = delete;
  AgentThread& operator=(const AgentThread&) = delete;
  ~AgentThread();

  /// Whether this thread is inside one.
  static bool running_here();

  /// Raises `SystemExit` in each, which takes effect when it next runs Python code. Under the GIL.
  static void interrupt_all();
};

/// Whether a thread had a tracer and a profiler. A debugger or profiler of the whole process stays.
struct Hooks {
  bool traced = false;
  bool profiled = false;
};

/// Holds the GIL around a handler or callback, and keeps what that leaves in `contextvars`,
/// `threading.local` and the hooks of `sys` from the next one on the thread.
class UserCode {
 public:
  UserCode();
  UserCode(const UserCode&) = delete;
  UserCode& operator=(const UserCode&) = delete;
  ~UserCode();

 private:
  AgentThread thread_;
  Gil gil_;
  py::object context_;
  Hooks hooks_;
};

/// The same for torch's own code, which takes the GIL itself if it has Python to run. Needs no GIL.
class TorchCode {
 public:
  TorchCode();
  TorchCode(const TorchCode&) = delete;
  TorchCode& operator=(const TorchCode&) = delete;
  ~TorchCode();

 private:
  Hooks hooks_;
};

/// Calls Python code that may let go of the GIL. `kwargs` is a dict or null.
py::object call(py::handle function, const py::tuple& args, py::handle kwargs);
py::object call(py::handle function, std::initializer_list<py::handle> args = {});

/// For a call from torch's own frames, which must never go on once the interpreter is about to exit.
py::object call_from_torch(py::handle function, py::handle argument);

/// The owner of a new reference from the C API. Throws the pending error if it is null.
inline py::object checked(PyObject* reference) {
  if (reference == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(reference);
}

/// What a wait on this thread should run: Python's signal handlers on the main thread, else nothing.
InterruptCheck signal_check();

/// From seconds, where none or very many mean no limit, and none to spare mean just that.
Timeout limit_of(std::optional<double> seconds);

/// Waits under the GIL, which it lets go of, and gives `done()`. Ctrl-C interrupts it.
template <typename T>
bool wait_without_gil(const Future<T>& future, std::optional<double> seconds) {
  const Timeout limit = limit_of(seconds);
  if (future.done()) return true;
  const InterruptCheck check = signal_check();
  const NoGil no_gil;
  if (!limit) future.wait(check);
  return future.wait_for(limit.value_or(Clock::duration()), check);
}

/// Notes which thread is the main one, which a fork may change. Under the GIL; an extension calls it first
/// when it is imported.
void find_main_thread();

/// From now on the agent's threads never get the GIL: the interpreter is about to exit without them.
void lock_out_agent_threads();

}  // namespace tensorway::python
