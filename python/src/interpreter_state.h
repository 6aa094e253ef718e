#pragma once

#include <Python.h>
#include <unistd.h>

// What the process knows about Python on tensorway's threads. `_core` alone compiles interpreter_state.cc,
// and lends the one object to the other extensions in a capsule. They use it through the scopes of
// interpreter.h.
//
// The extensions may have different versions of pybind11, so none of its types or exceptions passes here.

namespace tensorway::python {

inline constexpr const char* kInterpreterCapsule = "tensorway._core.interpreter_state";

/// Whether a thread had a trace function and a profile function.
struct TraceHooks {
  bool traced = false;
  bool profiled = false;
};

/// Any thread may use it, with or without the GIL, unless a method says otherwise. It is never destroyed.
class InterpreterState {
 public:
  /// Gives a thread that Python did not start a thread state, which it keeps until it ends.
  virtual PyGILState_STATE acquire_gil() = 0;
  [[nodiscard]] virtual bool is_main_thread() const = 0;

  /// These nest.
  virtual void enter_agent_thread() = 0;
  virtual void leave_agent_thread() = 0;
  [[nodiscard]] virtual bool in_agent_thread() const = 0;
  /// Raises `SystemExit` in each agent thread when it next runs Python code. Under the GIL.
  virtual void interrupt_agent_threads() = 0;

  /// These nest too. The outermost leave clears the thread's locals, and the hooks that it did not have
  /// `before`. So a debugger or profiler of the whole process stays.
  virtual TraceHooks enter_user_code() = 0;
  virtual void leave_user_code(TraceHooks before) = 0;

  /// From now on any thread but the main one parks when it asks for the GIL: the interpreter is about to
  /// exit.
  virtual void lock_out_agent_threads() = 0;
  [[nodiscard]] virtual bool locked_out() const = 0;

 protected:
  ~InterpreterState() = default;
};

/// Defined only in `_core`, which calls it once when it is imported.
InterpreterState* make_interpreter_state(unsigned long main_thread);

[[noreturn]] inline void park_for_ever() {
  for (;;) pause();
}

/// Runs a C function of the interpreter. An exiting interpreter ends any other thread that asks for the GIL
/// by unwinding its stack, which would abort in a C++ frame. So this parks such a thread instead.
template <typename Body>
[[gnu::noinline]] auto park_if_unwound(Body body) {
  struct Trap {
    bool armed = true;
    ~Trap() {
      if (armed) park_for_ever();
    }
  } trap;
  auto result = body();
  trap.armed = false;
  return result;
}

}  // namespace tensorway::python
