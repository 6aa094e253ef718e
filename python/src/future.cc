#include "future.h"

#include <ATen/Context.h>
#include <pybind11/stl.h>
#include <torch/csrc/jit/python/pybind_utils.h>

#include <utility>
#include <vector>

#include "tensorway/rpc/detail/locking_promise.h"
#include "tensorway/rpc/detail/waiting.h"
#include "tensorway/torch/detail/server.h"
#include "tensorway/torch/detail/torch_future.h"
#include "values.h"

namespace tensorway::python {
namespace {

using detail::FutureAccess;
using rpc::Streams;
using rpc::detail::Waiting;
using TorchFuture = c10::ivalue::Future;

/// Python functions that the package installs on import. They are never freed.
py::handle await_call;
py::handle check_callback;

/// The error of a torch future whose call raised. Each wait makes a new Python exception of it: a stored one
/// would refer to its future through the traceback, in a cycle that the collector cannot see.
class PythonCallError : public std::runtime_error {
 public:
  using Response = std::variant<Future<rpc::Message>, rpc::detail::UnencodedMessage>;

  explicit PythonCallError(Response response, Streams::Handover handover = {})
      : std::runtime_error("the remote call raised an exception"),
        response_(std::make_shared<Response>(std::move(response))),
        handover_(std::move(handover)) {}

  /// Under the GIL.
  void raise() const {
    handover_.take();
    const auto* unencoded = std::get_if<rpc::detail::UnencodedMessage>(response_.get());
    response_value(unencoded != nullptr ? unencoded->as_decoded()
                                        : rpc::detail::decode_response(std::get<0>(*response_).get()),
                   {});
  }

 private:
  std::shared_ptr<const Response> response_;
  Streams::Handover handover_;
};

/// The value of a torch future, unpickled at first use, so that completing the future needs no GIL.
///
/// Every way to a future's value ends in `getPyObject`, on the thread that will use it, so that is where its
/// streams are put in order. Torch's future could do that itself, but not for `value()`, nor without
/// unpickling at completion and making a context on device 0.
class LazyValue final : public c10::ivalue::PyObjectHolder {
 public:
  LazyValue(Future<rpc::Message> response, ResultStyle style, std::shared_ptr<Streams> streams)
      : response_(std::move(response)), style_(style), streams_(std::move(streams)) {}
  LazyValue(py::object value, Streams::Handover handover)
      : value_(std::move(value)), handover_(std::move(handover)) {}

  PyObject* getPyObject() override {
    const Gil gil;
    if (!value_.get()) {
      py::object value = response_value(rpc::detail::decode_response(response_.get()), style_);
      // The tensors have landed, but unpickling may have made others, on this thread's streams.
      Streams::Handover handover = make_handover(streams_, value);
      // Both steps may release the GIL, so another thread may have set the value meanwhile.
      if (!value_.get()) {
        handover_ = std::move(handover);
        value_.get() = std::move(value);
        return value_.get().ptr();
      }
    }
    handover_.take();
    return value_.get().ptr();
  }

  c10::InferredType tryToInferType() override { return c10::InferredType(c10::PyObjectType::get()); }

  c10::IValue toIValue(const c10::TypePtr& type, std::optional<std::int32_t> length) override {
    const Gil gil;
    return torch::jit::toIValue(getPyObject(), type, length);
  }

  std::string toStr() override {
    const Gil gil;
    return py::str(getPyObject());
  }

  /// Only futures that track devices call this, and ours do not.
  std::vector<at::Tensor> extractTensors() override { return {}; }

  /// Under the GIL.
  void drop_value() { value_.get() = py::object(); }

 private:
  Future<rpc::Message> response_;
  ResultStyle style_;
  std::shared_ptr<Streams> streams_;
  GilSafeObject value_;
  Streams::Handover handover_;
};

void succeed(TorchFuture& future, c10::intrusive_ptr<LazyValue> value) {
  future.markCompleted(c10::intrusive_ptr<c10::ivalue::PyObjectHolder>(std::move(value)));
}

/// A call's future, or one made from it by `then`. Its members are under the GIL.
///
/// Python's methods go to the agent's own future, so that the waiter polls. Torch's functions, such as
/// `collect_all`, see only the base class, whose future an agent thread completes.
///
/// pybind11 would reach this class from torch's `enable_shared_from_this` by a `dynamic_cast`, which does not
/// compile. The second, unused one makes it use the given holder instead.
class CallFuture : public torch::jit::PythonFutureWrapper, public std::enable_shared_from_this<CallFuture> {
 public:
  static std::shared_ptr<CallFuture> make(Operation<rpc::Message> operation,
                                          std::shared_ptr<Streams> streams) {
    const std::shared_ptr<PythonFutureWrapper> base(
        static_cast<PythonFutureWrapper*>(new CallFuture(std::move(operation), std::move(streams))),
        [](PythonFutureWrapper* future) { delete static_cast<CallFuture*>(future); });
    return std::static_pointer_cast<CallFuture>(base);
  }

  CallFuture(const CallFuture&) = delete;
  CallFuture& operator=(const CallFuture&) = delete;

  ~CallFuture() {
    // If only the pending completion still refers to the future, drop the value here. Otherwise the thread
    // that completes it would have to wait for the GIL.
    if (value_ && fut.use_count() == 2 && !fut->completed() && PyGILState_Check() != 0) value_->drop_value();
  }

  void attach_to_call(ResultStyle style, rpc::Agent agent, const rpc::PendingCall& call) {
    agent_.emplace(std::move(agent));
    call_ = call;
    value_ = c10::make_intrusive<LazyValue>(operation_.result, style, streams_);
    FutureAccess::continue_with(
        operation_.result, [future = fut, value = value_](const Future<rpc::Message>& response) {
          const bool returned = !response.failure() && !rpc::detail::response_failed(response.get());
          const c10::intrusive_ptr<c10::ivalue::PyObjectHolder> holder = value;
          if (returned && rpc::detail::complete_if_no_callbacks(*future, holder)) return;
          // Torch runs the callbacks of `collect_all` futures in here.
          run_on_agent_thread([&] {
            if (returned) return succeed(*future, value);
            future->setError(response.failure() ? std::make_exception_ptr(*response.failure())
                                                : std::make_exception_ptr(PythonCallError(response)));
          });
        });
  }

  [[nodiscard]] bool is_done() const { return value_ ? operation_.result.done() : fut->completed(); }

  [[nodiscard]] Waiting waiting(Waiting::How how) const { return {*agent_, call_.id, how}; }

  py::object wait_for_value(std::optional<double> seconds) {
    if (is_done()) return get_value();
    if (const Waiting mark = waiting(Waiting::How::kBlocking);
        !(value_ ? wait_without_gil(operation_.result, seconds) : wait_without_gil(finished_, seconds))) {
      py::set_error(py::module_::import("tensorway").attr("NotReady"),
                    py::str("the call has not ended within {:g} s").format(seconds.value_or(0)));
      throw py::error_already_set();
    }
    return get_value();
  }

  bool cancel(bool waits) {
    if (!value_) return false;
    const Future<bool> answer = agent_->cancel(call_);
    return waits && wait_without_gil(answer, {}) && answer.get() && wait_without_gil(operation_.result, {});
  }

  py::object get_value() {
    if (!is_done()) throw std::runtime_error("the future has no value yet: call wait()");
    return py::reinterpret_borrow<py::object>(value_ ? value_->getPyObject() : fut->value().toPyObject());
  }

  std::shared_ptr<CallFuture> chain(py::function callback) {
    auto child = CallFuture::make(operation_, streams_);
    child->agent_.emplace(agent_->borrow());
    child->call_.id = call_.id;
    auto finished = std::make_shared<rpc::detail::LockingPromise<void>>(operation_.released);
    child->finished_ = finished->future();
    child->fut->addCallback([finished](TorchFuture& /*done*/) { finished->succeed(); });
    add_callback(std::move(callback), child);
    return child;
  }

  void add_callback(py::function callback, std::shared_ptr<CallFuture> child) {
    callbacks_.push_back(
        {GilSafeObject(std::move(callback)), std::move(child), rpc::detail::CallContext::current()});
    if (std::exchange(scheduled_, true)) return;
    fut->addCallback([self = shared()](TorchFuture& /*done*/) { self->schedule(); });
  }

 private:
  struct QueuedCallback {
    GilSafeObject callback;
    /// Null for `add_done_callback`.
    std::shared_ptr<CallFuture> child;
    rpc::detail::CallContext call_context;
  };

  CallFuture(Operation<rpc::Message> operation, std::shared_ptr<Streams> streams)
      : PythonFutureWrapper(c10::make_intrusive<TorchFuture>(c10::PyObjectType::get())),
        operation_(std::move(operation)),
        streams_(std::move(streams)) {}

  std::shared_ptr<CallFuture> shared() {
    return std::static_pointer_cast<CallFuture>(PythonFutureWrapper::shared_from_this());
  }

  /// Runs the callbacks on one of the agent's threads, through `on_done` of a future that is done already.
  /// Needs no GIL once `fut` is complete.
  void schedule() {
    const auto run = [self = shared()](const auto& /*done*/) { self->run_callbacks(); };
    if (operation_.result.valid()) {
      operation_.result.on_done(run);
    } else {
      operation_.released.on_done(run);
    }
  }

  /// One thread at a time runs the callbacks, so they keep their order.
  void run_callbacks() {
    const Gil gil;
    while (!callbacks_.empty()) {
      for (QueuedCallback& queued : std::exchange(callbacks_, {})) run_user_code([&] { run(queued); });
    }
    scheduled_ = false;
  }

  void run(QueuedCallback& queued) {
    // A chained future should not keep the memory of the call's response.
    if (queued.child && queued.child->operation_.released.done()) queued.child->operation_.result = {};
    c10::intrusive_ptr<LazyValue> value;
    std::exception_ptr error;
    try {
      const rpc::detail::CallContext::Scope call_context(queued.call_context);
      const Streams::Scope scope(*streams_);
      callback_work_.take();
      try {
        py::object result = call(queued.callback.get(), {py::cast(shared())});
        if (!queued.child) return;
        queued.child->callback_work_ = make_handover(streams_, result);
        value = c10::make_intrusive<LazyValue>(std::move(result), queued.child->callback_work_);
      } catch (py::error_already_set& raised) {
        if (!queued.child) return raised.discard_as_unraisable(queued.callback.get());
        // What it raised may be the error of its future, passed on.
        rpc::detail::UnencodedMessage response =
            python_failure(raised, {}, fut->hasError() ? "call" : "callback");
        queued.child->callback_work_ = {streams_, {}};
        error = std::make_exception_ptr(PythonCallError(std::move(response), queued.child->callback_work_));
      }
    } catch (const std::exception& failure) {
      // A device has failed.
      if (!queued.child) {
        py::set_error(PyExc_RuntimeError, failure.what());
        return PyErr_WriteUnraisable(queued.callback.get().ptr());
      }
      error = std::current_exception();
    }
    // Outside the scope: the callbacks of `collect_all` futures run in here, and torch carries no events from
    // those to their waiters. On the default stream they are at least in order with most of them.
    error ? queued.child->fut->setError(error) : succeed(*queued.child->fut, std::move(value));
  }

  Operation<rpc::Message> operation_;
  std::shared_ptr<Streams> streams_;
  /// Null in a chained future.
  c10::intrusive_ptr<LazyValue> value_;
  std::optional<rpc::Agent> agent_;
  /// A chained future has only its id.
  rpc::PendingCall call_;
  /// What a wait for a chained future blocks on. Torch's own wait cannot be interrupted, and would not tell
  /// the thread pool that a handler is blocked.
  Future<void> finished_;
  /// The device work of the callback that completed this chained future. Later callbacks wait for it, even if
  /// they ignore the value.
  Streams::Handover callback_work_;
  std::vector<QueuedCallback> callbacks_;
  bool scheduled_ = false;
};

}  // namespace

py::object make_future(const rpc::PendingCall& call, ResultStyle style, rpc::Agent agent) {
  auto future = CallFuture::make({call.result, call.released}, agent.streams());
  future->attach_to_call(style, std::move(agent), call);
  return py::cast(std::move(future));
}

void bind_future(py::module_& module) {
  // Global, because these errors also come out of torch's functions.
  py::register_exception_translator([](std::exception_ptr thrown) {
    try {
      std::rethrow_exception(std::move(thrown));
    } catch (const PythonCallError& raised) {
      raised.raise();
    }
  });

  module.def("install_awaiting", [](py::function await, py::function check) {
    await_call = await.release();
    check_callback = check.release();
  });
  module.def("waiting_for", [](const CallFuture& future, Waiting::How how) { return future.waiting(how); });
  py::class_<CallFuture, torch::jit::PythonFutureWrapper, std::shared_ptr<CallFuture>>(module, "Future")
      .def("done", &CallFuture::is_done)
      .def("wait", &CallFuture::wait_for_value, py::arg("timeout") = py::none())
      .def("cancel", [](CallFuture& self) { return self.cancel(/*waits=*/true); })
      .def("__await__",
           [](const std::shared_ptr<CallFuture>& self) {
             const py::cpp_function abandon([self] { self->cancel(/*waits=*/false); });
             const py::cpp_function waiting([self](Waiting::How how) { return self->waiting(how); });
             return call(await_call, {py::cast(self), abandon, waiting});
           })
      .def("value", &CallFuture::get_value)
      .def("then", &CallFuture::chain, py::arg("callback"))
      .def(
          "add_done_callback",
          [](CallFuture& self, py::function callback) {
            call(check_callback, {callback});
            self.add_callback(std::move(callback), {});
          },
          py::arg("callback"))
      .def("set_result", [](const CallFuture& /*self*/, py::handle /*result*/) {
        throw std::runtime_error("a Future can only be marked completed once, and this one is by its call");
      });
}

}  // namespace tensorway::python
