#include "resumable.h"

#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>
#include <c10/util/ScopeExit.h>

#include "calls.h"
#include "host_buffers.h"
#include "serving.h"
#include "stream.h"
#include "tensorway/rpc/detail/resumable_call.h"

namespace tensorway::python {
namespace {

using rpc::detail::ResumableCall;

/// A Python function that the package installs on import. It is never freed.
py::handle start_on_event_loop;

/// Sets how many `torch.autocast` blocks this thread is in, which `at::ThreadLocalState` leaves out. Returns
/// the number before.
int exchange_autocast_depth(int depth) {
  int now = at::autocast::increment_nesting();
  const int before = now - 1;
  while (now != depth)
    now = now < depth ? at::autocast::increment_nesting() : at::autocast::decrement_nesting();
  return before;
}

/// A call between its steps. Each step finds torch's thread-local state, such as the grad mode, as the one
/// before left it, whichever thread it runs on and whatever has run there since. Used under the GIL.
class SuspendedCall {
 public:
  SuspendedCall(rpc::detail::Reply& reply, ResumableCall::On on, bool by_name)
      : agent(reply.agent().borrow()),
        resumable(reply.responder(), on),
        call_context_(reply.call_context()),
        autograd_(call_context_.context),
        by_name_(by_name),
        reply_(std::move(reply)) {}

  void step(c10::function_ref<void()> body) {
    const rpc::detail::CallScope::Step step(resumable);
    const rpc::detail::CallContext::Scope context({.context = autograd_, .profile = call_context_.profile});
    const at::ThreadLocalStateGuard torch_state(torch_state_);
    const int outer_autocasts = exchange_autocast_depth(autocasts_);
    const auto save = c10::make_scope_exit([this, outer_autocasts] {
      autocasts_ = exchange_autocast_depth(outer_autocasts);
      // The weights may change before the next step, so their casts must not stay cached.
      if (autocasts_ > 0) at::autocast::clear_cache();
      torch_state_ = at::ThreadLocalState();
      autograd_ = rpc::detail::AutogradScope::current();
      if (reply_) return;
      // A task that outlasts the call must not keep its caller's context.
      if (autograd_ == call_context_.context) autograd_.reset();
      call_context_ = {};
    });
    body();
  }

  /// As `ResumableCall::send_item`. Raises if the item cannot be pickled.
  Future<void> send_item(py::object item) {
    // `borrowed` is ignored, since no generator could know when it may write the value again.
    rpc::detail::UnencodedMessage response = python_result(item, /*in_place=*/false, /*for_rref=*/true);
    item = py::object();
    mark_unshared_arrays(response.tensors);
    return resumable.send_item(reply_->make_response(std::move(response)));
  }

  /// Answers with what `get_result` returns or raises.
  void finish(c10::function_ref<py::object()> get_result) {
    if (reply_) answer(*std::exchange(reply_, std::nullopt), by_name_, get_result);
  }

  /// For an abandoned call, whose caller has its error already.
  void drop_reply() { reply_.reset(); }

  const rpc::Agent agent;
  ResumableCall resumable;

 private:
  rpc::detail::CallContext call_context_;
  rpc::detail::AutogradContextPtr autograd_;
  at::ThreadLocalState torch_state_;
  int autocasts_ = 0;
  const bool by_name_;
  std::optional<rpc::detail::Reply> reply_;
};

/// Runs an iterator on handler threads for as long as its reader has room, and holds none in between. If it
/// is an actor's method, it keeps the actor's turn to its end.
class GeneratorCall : public std::enable_shared_from_this<GeneratorCall> {
 public:
  GeneratorCall(rpc::detail::Reply& reply, py::handle iterator)
      : context_(checked(PyContext_CopyCurrent())),
        iterator_(py::reinterpret_borrow<py::object>(iterator)),
        call_(reply, ResumableCall::On::kHandlerThreads, /*by_name=*/false) {}

  /// Needs no GIL.
  void schedule() {
    call_.agent.post([self = shared_from_this()] { self->resume(); });
  }

 private:
  void resume() {
    Future<void> room;
    run_user_code([&] {
      if (PyContext_Enter(context_.get().ptr()) != 0) throw py::error_already_set();
      const auto leave = c10::make_scope_exit([this] { PyContext_Exit(context_.get().ptr()); });
      call_.step([&] { room = run(); });
    });
    if (!room.valid()) return call_.resumable.end_turn();
    detail::FutureAccess::on_unlock(room,
                                    [self = shared_from_this()](const auto& /*room*/) { self->schedule(); });
  }

  /// Gives no future once the call is over.
  Future<void> run() {
    std::exception_ptr error;
    try {
      if (Future<void> room = send_items(); room.valid()) return room;
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    close_iterator();
    call_.finish([&]() -> py::object {
      if (error) std::rethrow_exception(error);
      return py::none();
    });
    return {};
  }

  Future<void> send_items() {
    if (call_.resumable.abandoned()) return {};
    PyObject* const iterator = iterator_.get().ptr();
    while (PyObject* item = park_if_unwound([&] { return PyIter_Next(iterator); })) {
      if (Future<void> room = call_.send_item(checked(item)); room.valid()) return room;
      // Only Python code lets other threads have the GIL.
      if (!PyGen_Check(iterator)) NoGil();
    }
    if (PyErr_Occurred() != nullptr) throw py::error_already_set();
    return {};
  }

  void close_iterator() {
    const py::object iterator = std::move(iterator_.get());
    try {
      if (py::hasattr(iterator, "close")) call(iterator.attr("close"));
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable(iterator);
    }
  }

  /// Its context variables.
  GilSafeObject context_;
  GilSafeObject iterator_;
  SuspendedCall call_;
};

void serve_on_event_loop(rpc::detail::Reply& reply, py::handle work, bool by_name) {
  const py::str url(reply.agent().url());
  const py::bool_ streams(reply.streams());
  const py::object suspended =
      py::cast(std::make_unique<SuspendedCall>(reply, ResumableCall::On::kEventLoop, by_name));
  try {
    call(start_on_event_loop, {url, suspended, work, streams});
  } catch (py::error_already_set& error) {
    suspended.cast<SuspendedCall&>().finish([&]() -> py::object { throw error; });
  }
}

/// Runs a Python function without arguments, from any thread.
auto python_callback(py::function function) {
  return [held = std::make_shared<GilSafeObject>(std::move(function))](const auto&... /*ignored*/) {
    const Gil gil;
    try {
      call(held->get());
    } catch (py::error_already_set& error) {
      error.discard_as_unraisable(held->get());
    }
  };
}

}  // namespace

bool is_coroutine(py::handle object) {
  const PyAsyncMethods* methods = Py_TYPE(object.ptr())->tp_as_async;
  return methods != nullptr && methods->am_await != nullptr && py::hasattr(object, "send");
}

void serve_coroutine(rpc::detail::Reply& reply, py::handle coroutine, bool by_name) {
  serve_on_event_loop(reply, coroutine, by_name);
}

void serve_stream(rpc::detail::Reply& reply, py::handle items) {
  if (PyAIter_Check(items.ptr()) != 0) return serve_on_event_loop(reply, items, /*by_name=*/false);
  if (PyIter_Check(items.ptr()) != 0) return std::make_shared<GeneratorCall>(reply, items)->schedule();
  if (is_coroutine(items)) call(items.attr("close"));
  PyErr_Format(PyExc_TypeError,
               "rpc_stream needs a function that yields or returns an iterator, but this one returned a %s",
               Py_TYPE(items.ptr())->tp_name);
  throw py::error_already_set();
}

void bind_resumable(py::module_& module) {
  py::class_<SuspendedCall>(module, "SuspendedCall")
      .def("step", [](SuspendedCall& self, py::handle callback,
                      const py::tuple& args) { self.step([&] { call(callback, args, {}); }); })
      .def("take_turn",
           [](SuspendedCall& self, py::function on_granted) {
             const Future<void> turn = self.resumable.take_turn();
             // Whoever passes a turn on has just run Python, so it may as well wait for the GIL once more.
             if (turn.valid()) detail::FutureAccess::on_unlock(turn, python_callback(std::move(on_granted)));
             return !turn.valid();
           })
      .def("end_turn", [](SuspendedCall& self) { self.resumable.end_turn(); })
      .def("abandoned", [](const SuspendedCall& self) { return self.resumable.abandoned(); })
      .def("on_abandoned",
           [](SuspendedCall& self, py::function action) {
             self.resumable.on_abandoned(python_callback(std::move(action)));
           })
      .def("send_item",
           [](SuspendedCall& self, py::object item) { return to_signal(self.send_item(std::move(item))); })
      .def("succeed",
           [](SuspendedCall& self, py::handle get_result) { self.finish([&] { return call(get_result); }); })
      .def("fail",
           [](SuspendedCall& self, py::handle error) {
             self.finish([&]() -> py::object {
               PyErr_SetObject(py::type::handle_of(error).ptr(), error.ptr());
               throw py::error_already_set();
             });
           })
      .def("drop_reply", &SuspendedCall::drop_reply);
  module.def("install_event_loop", [](py::function start) { start_on_event_loop = start.release(); });
  module.def("run_as_handler", [](py::handle body) { run_on_agent_thread([&] { call(body); }); });
}

}  // namespace tensorway::python
