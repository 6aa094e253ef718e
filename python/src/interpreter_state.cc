#include "interpreter_state.h"

#include <pthread.h>

#include <atomic>
#include <mutex>
#include <vector>

namespace tensorway::python {
namespace {

struct AgentThreads {
  std::mutex mutex;
  std::vector<unsigned long> ids;
};

std::atomic<unsigned long> main_thread_id = 0;
std::atomic<bool> threads_locked_out = false;
/// Never destroyed, since the threads may outlast `exit`.
AgentThreads* agent_threads = nullptr;

/// The Python thread state of a thread that Python did not start. Making and destroying one for each call
/// would cost more than the rest of a small call.
class KeptThreadState {
 public:
  KeptThreadState() = default;
  KeptThreadState(const KeptThreadState&) = delete;
  KeptThreadState& operator=(const KeptThreadState&) = delete;

  ~KeptThreadState() {
    if (!usable()) return;
    park_if_unwound([] { return PyGILState_Ensure(); });
    PyGILState_Release(PyGILState_LOCKED);
    PyGILState_Release(PyGILState_UNLOCKED);
  }

  /// Makes one if the thread has none. Needs no GIL.
  void ensure() {
    if (PyGILState_GetThisThreadState() != nullptr || threads_locked_out) return;
    kept_ = PyThreadState_New(PyInterpreterState_Main()) != nullptr;
  }

  /// Whether this made the thread's state, and an exiting interpreter cannot have freed it.
  [[nodiscard]] bool usable() const { return kept_ && !threads_locked_out; }

 private:
  bool kept_ = false;
};

thread_local KeptThreadState kept_state;
thread_local int agent_thread_depth = 0;
thread_local int user_code_depth = 0;

TraceHooks hooks_of(const PyThreadState& state) {
  return {.traced = state.c_tracefunc != nullptr, .profiled = state.c_profilefunc != nullptr};
}

/// Whether `clear_locals` has anything to do. Only the thread itself adds to its state, so it needs no GIL.
bool has_locals(const PyThreadState& state, TraceHooks before) {
  const TraceHooks now = hooks_of(state);
#if PY_VERSION_HEX >= 0x030d0000
  if (state.threading_local_key != nullptr) return true;
#endif
  return state.context != nullptr || (state.dict != nullptr && PyDict_GET_SIZE(state.dict) > 0) ||
         (now.traced && !before.traced) || (now.profiled && !before.profiled);
}

/// Under the GIL. CPython has no public function that resets a thread state, so this writes its fields.
void clear_locals(TraceHooks before) {
  PyDict_Clear(PyThreadState_GetDict());
  PyThreadState* const state = PyThreadState_Get();
  Py_CLEAR(state->context);
  // A context variable caches its value until this number changes.
  ++state->context_ver;
#if PY_VERSION_HEX >= 0x030d0000
  // Freeing the sentinel makes every `threading.local` drop what it holds for this thread.
  Py_CLEAR(state->threading_local_key);
  Py_CLEAR(state->threading_local_sentinel);
#endif
  if (!before.traced && state->c_tracefunc != nullptr) PyEval_SetTrace(nullptr, nullptr);
  if (!before.profiled && state->c_profilefunc != nullptr) PyEval_SetProfile(nullptr, nullptr);
}

class CoreInterpreterState final : public InterpreterState {
 public:
  PyGILState_STATE acquire_gil() override {
    if (threads_locked_out && !is_main_thread() && PyGILState_Check() == 0) park_for_ever();
    kept_state.ensure();
    return park_if_unwound([] { return PyGILState_Ensure(); });
  }

  [[nodiscard]] bool is_main_thread() const override { return PyThread_get_thread_ident() == main_thread_id; }

  void enter_agent_thread() override {
    if (agent_thread_depth++ > 0) return;
    const std::lock_guard lock(agent_threads->mutex);
    agent_threads->ids.push_back(PyThread_get_thread_ident());
  }

  void leave_agent_thread() override {
    if (--agent_thread_depth > 0) return;
    const std::lock_guard lock(agent_threads->mutex);
    std::erase(agent_threads->ids, PyThread_get_thread_ident());
  }

  [[nodiscard]] bool in_agent_thread() const override { return agent_thread_depth > 0; }

  void interrupt_agent_threads() override {
    const std::lock_guard lock(agent_threads->mutex);
    for (const unsigned long thread : agent_threads->ids) PyThreadState_SetAsyncExc(thread, PyExc_SystemExit);
  }

  TraceHooks enter_user_code() override {
    ++user_code_depth;
    kept_state.ensure();
    return kept_state.usable() ? hooks_of(*PyGILState_GetThisThreadState()) : TraceHooks();
  }

  void leave_user_code(TraceHooks before) override {
    if (--user_code_depth > 0 || !kept_state.usable()) return;
    if (!has_locals(*PyGILState_GetThisThreadState(), before)) return;
    const PyGILState_STATE gil = acquire_gil();
    clear_locals(before);
    PyGILState_Release(gil);
  }

  void lock_out_agent_threads() override { threads_locked_out = true; }
  [[nodiscard]] bool locked_out() const override { return threads_locked_out; }
};

}  // namespace

InterpreterState* make_interpreter_state(unsigned long main_thread) {
  main_thread_id = main_thread;
  agent_threads = new AgentThreads;
  // A forked child has only the thread that forked, which Python makes its main one.
  pthread_atfork(nullptr, nullptr, [] {
    main_thread_id = PyThread_get_thread_ident();
    agent_threads = new AgentThreads;
  });
  static CoreInterpreterState state;
  return &state;
}

}  // namespace tensorway::python
