#include "interpreter.h"

#include <pthread.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <mutex>
#include <vector>

namespace tensorway::python {
namespace {

std::atomic<unsigned long> main_thread = 0;
std::atomic<bool> locked_out = false;
thread_local int agent_thread_depth = 0;

struct AgentThreads {
  std::mutex mutex;
  std::vector<unsigned long> ids;
};

/// Never destroyed, since the threads may outlast `exit`. A forked child has none of them, and starts afresh.
AgentThreads* agent_threads = [] {
  pthread_atfork(nullptr, nullptr, [] { agent_threads = new AgentThreads; });
  return new AgentThreads;
}();

[[noreturn]] void park() {
  for (;;) pause();
}

/// Runs a C function of the interpreter. Only the forced end of the thread can unwind out of one.
template <typename Body>
[[gnu::noinline]] auto or_park(Body body) {
  struct Trap {
    bool armed = true;
    ~Trap() {
      if (armed) park();
    }
  } trap;
  auto result = body();
  trap.armed = false;
  return result;
}

/// Making and destroying a thread state for each call would cost more than the rest of a small call.
class KeptThreadState {
 public:
  KeptThreadState() = default;
  KeptThreadState(const KeptThreadState&) = delete;
  KeptThreadState& operator=(const KeptThreadState&) = delete;

  ~KeptThreadState() {
    if (!kept_ || locked_out) return;
    or_park([] { return PyGILState_Ensure(); });
    PyGILState_Release(PyGILState_LOCKED);
    PyGILState_Release(PyGILState_UNLOCKED);
  }

  /// Makes one if the thread has none. Needs no GIL.
  void ensure() {
    if (PyGILState_GetThisThreadState() != nullptr || locked_out) return;
    kept_ = PyThreadState_New(PyInterpreterState_Main()) != nullptr;
  }

  [[nodiscard]] bool kept() const { return kept_; }

 private:
  bool kept_ = false;
};

struct ThreadData {
  KeptThreadState kept_state;
  int user_code_depth = 0;
};

ThreadData& own_thread_data() {
  thread_local ThreadData data;
  return data;
}

/// Both extensions have this file, and either may be the first to run Python on a thread. So both use the
/// data of the one that was imported first.
ThreadData& (*thread_data)() = own_thread_data;

PyGILState_STATE acquire() {
  if (locked_out && PyThread_get_thread_ident() != main_thread && PyGILState_Check() == 0) park();
  thread_data().kept_state.ensure();
  return or_park([] { return PyGILState_Ensure(); });
}

Hooks hooks_of(const PyThreadState& state) {
  return {.traced = state.c_tracefunc != nullptr, .profiled = state.c_profilefunc != nullptr};
}

/// Whether `forget_locals` has anything to do. Only the thread itself adds to its state, so it needs no GIL.
bool has_locals(const PyThreadState& state, Hooks before) {
  const Hooks now = hooks_of(state);
#if PY_VERSION_HEX >= 0x030d0000
  if (state.threading_local_key != nullptr) return true;
#endif
  return state.context != nullptr || (state.dict != nullptr && PyDict_GET_SIZE(state.dict) > 0) ||
         (now.traced && !before.traced) || (now.profiled && !before.profiled);
}

void forget_locals(Hooks before) {
  PyDict_Clear(PyThreadState_GetDict());
  PyThreadState* const state = PyThreadState_Get();
  Py_CLEAR(state->context);
  // Variables cache their values by this number.
  ++state->context_ver;
#if PY_VERSION_HEX >= 0x030d0000
  // The sentinel's end makes every `threading.local` drop what it holds for this thread.
  Py_CLEAR(state->threading_local_key);
  Py_CLEAR(state->threading_local_sentinel);
#endif
  if (!before.traced && state->c_tracefunc != nullptr) PyEval_SetTrace(nullptr, nullptr);
  if (!before.profiled && state->c_profilefunc != nullptr) PyEval_SetProfile(nullptr, nullptr);
}

void run_signal_handlers() {
  const Gil gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

}  // namespace

Gil::Gil() : state_(acquire()) {}

Gil::~Gil() { PyGILState_Release(state_); }

NoGil::NoGil() : state_(PyEval_SaveThread()) {}

NoGil::~NoGil() {
  or_park([this] {
    PyEval_RestoreThread(state_);
    return true;
  });
}

Held::~Held() {
  if (!object_) return;
  const Gil gil;
  object_.release().dec_ref();
}

AgentThread::AgentThread() {
  if (agent_thread_depth++ > 0) return;
  const std::lock_guard lock(agent_threads->mutex);
  agent_threads->ids.push_back(PyThread_get_thread_ident());
}

AgentThread::~AgentThread() {
  if (--agent_thread_depth > 0) return;
  const std::lock_guard lock(agent_threads->mutex);
  std::erase(agent_threads->ids, PyThread_get_thread_ident());
}

bool AgentThread::running_here() { return agent_thread_depth > 0; }

void AgentThread::interrupt_all() {
  const std::lock_guard lock(agent_threads->mutex);
  for (const unsigned long thread : agent_threads->ids) PyThreadState_SetAsyncExc(thread, PyExc_SystemExit);
}

UserCode::UserCode() : context_(checked(PyContext_New())), hooks_(hooks_of(*PyThreadState_Get())) {
  if (PyContext_Enter(context_.ptr()) != 0) throw py::error_already_set();
  ++thread_data().user_code_depth;
}

UserCode::~UserCode() {
  if (PyContext_Exit(context_.ptr()) != 0) PyErr_Clear();
  if (--thread_data().user_code_depth == 0 && thread_data().kept_state.kept()) forget_locals(hooks_);
}

TorchCode::TorchCode() {
  thread_data().kept_state.ensure();
  if (thread_data().kept_state.kept() && !locked_out) hooks_ = hooks_of(*PyGILState_GetThisThreadState());
  ++thread_data().user_code_depth;
}

TorchCode::~TorchCode() {
  if (--thread_data().user_code_depth > 0 || !thread_data().kept_state.kept() || locked_out) return;
  if (!has_locals(*PyGILState_GetThisThreadState(), hooks_)) return;
  const Gil gil;
  forget_locals(hooks_);
}

py::object call(py::handle function, const py::tuple& args, py::handle kwargs) {
  return checked(or_park([&] { return PyObject_Call(function.ptr(), args.ptr(), kwargs.ptr()); }));
}

py::object call(py::handle function, std::initializer_list<py::handle> args) {
  static_assert(sizeof(py::handle) == sizeof(void*));
  const auto* first = reinterpret_cast<PyObject* const*>(args.begin());
  return checked(or_park([&] { return PyObject_Vectorcall(function.ptr(), first, args.size(), nullptr); }));
}

py::object call_from_torch(py::handle function, py::handle argument) {
  PyObject* const result = or_park([&] { return PyObject_CallOneArg(function.ptr(), argument.ptr()); });
  if (locked_out && AgentThread::running_here()) {
    PyEval_SaveThread();
    park();
  }
  return checked(result);
}

InterruptCheck signal_check() {
  return PyThread_get_thread_ident() == main_thread ? run_signal_handlers : nullptr;
}

Timeout limit_of(std::optional<double> seconds) {
  // Longer ones would overflow the clock.
  constexpr double kForEver = 1e9;
  if (!seconds || *seconds >= kForEver) return std::nullopt;
  if (std::isnan(*seconds)) throw InvalidArgument("a timeout is a number of seconds, or None");
  return std::chrono::round<Clock::duration>(std::chrono::duration<double>(std::max(*seconds, 0.0)));
}

void find_main_thread() {
  auto& shared = py::get_or_create_shared_data<decltype(thread_data)>("tensorway.thread_data");
  if (shared == nullptr) shared = own_thread_data;
  if (thread_data != shared) thread_data = shared;
  main_thread = py::module_::import("threading").attr("main_thread")().attr("ident").cast<unsigned long>();
}

void lock_out_agent_threads() { locked_out = true; }

}  // namespace tensorway::python
