#include "stream.h"

#include "calls.h"
#include "tensorway/detail/promise.h"
#include "tensorway/rpc/detail/waiting.h"

namespace tensorway::python {
namespace {

using rpc::detail::Waiting;

struct StreamSignal {
  Future<void> future;
};

/// Used under the GIL, which it releases to wait.
class StreamReader {
 public:
  StreamReader(rpc::PendingCall call, rpc::Agent agent) : call_(std::move(call)), agent_(std::move(agent)) {}
  StreamReader(const StreamReader&) = delete;
  StreamReader& operator=(const StreamReader&) = delete;
  ~StreamReader() { close(); }

  /// The next item, or `end`. Ctrl-C interrupts the wait, and loses no item.
  py::object next(const py::object& end) {
    for (;;) {
      Future<void> ready;
      if (py::object item = poll(end, ready)) return item;
      const Waiting waiting(agent_, call_.id);
      try {
        wait_without_gil(ready, {});
      } catch (const std::exception&) {
        stop_waiting();
        throw;
      }
    }
  }

  /// (True, what `next` gives), or (False, a signal) if that would block.
  py::tuple try_next(const py::object& end) {
    Future<void> ready;
    const py::object item = poll(end, ready);
    if (item) return py::make_tuple(true, item);
    return py::make_tuple(false, to_signal(std::move(ready)));
  }

  [[nodiscard]] Waiting waiting(Waiting::How how) const { return {agent_, call_.id, how}; }

  void stop_waiting() const { call_.items.stop_waiting(); }

  void close() {
    closed_ = true;
    call_.items.close();
  }

 private:
  /// Null if there is nothing yet, and then sets `ready`. An error ends the stream, as it ends a generator.
  py::object poll(const py::object& end, Future<void>& ready) {
    if (broken_) broken_->raise();
    if (closed_) return end;
    try {
      rpc::detail::ItemStream::Next next = call_.items.next();
      if (next.item) return value_of(*next.item);
      ready = std::move(next.ready);
      if (ready.valid()) return {};
      // Under a profiler the result comes a moment later, from a thread that may need the GIL.
      wait_without_gil(call_.result, {});
      if (!std::exchange(closed_, true)) value_of(call_.result.get());
      return end;
    } catch (const Error& error) {
      broken_ = error;
      close();
      throw;
    } catch (const std::exception&) {
      close();
      throw;
    }
  }

  py::object value_of(const rpc::Message& message) {
    return response_value(rpc::detail::decode_response(message),
                          {.max_nesting = agent_.config().max_nesting});
  }

  const rpc::PendingCall call_;
  const rpc::Agent agent_;
  bool closed_ = false;
  /// Raised by every later read, so that a retry cannot take a stream that was cut short for a whole one.
  Failure broken_;
};

}  // namespace

py::object make_stream(rpc::PendingCall call, rpc::Agent agent) {
  return py::cast(std::make_unique<StreamReader>(std::move(call), std::move(agent)));
}

py::object to_signal(Future<void> future) {
  return future.valid() ? py::cast(StreamSignal{std::move(future)}) : py::none();
}

void bind_stream(py::module_& module) {
  py::enum_<Waiting::How>(module, "How")
      .value("BLOCKING", Waiting::How::kBlocking)
      .value("SUSPENDED", Waiting::How::kSuspended)
      .value("IN_SUBTASK", Waiting::How::kInSubtask);
  // The wait ends with the object.
  const py::class_<Waiting> waiting(module, "Waiting");

  py::class_<StreamSignal>(module, "Signal")
      .def("done", [](const StreamSignal& self) { return self.future.done(); })
      .def("wait", [](const StreamSignal& self) { wait_without_gil(self.future, {}); })
      .def("add_done_callback", [](const StreamSignal& self, py::function callback) {
        detail::FutureAccess::continue_with(
            self.future, [held = std::make_shared<GilSafeObject>(std::move(callback))](const auto& /*done*/) {
              const Gil gil;
              call(held->get(), {py::none()});
            });
      });

  py::class_<StreamReader>(module, "StreamReader")
      .def("next", &StreamReader::next)
      .def("try_next", &StreamReader::try_next)
      .def("waiting", &StreamReader::waiting)
      .def("stop_waiting", &StreamReader::stop_waiting)
      .def("close", &StreamReader::close);
}

}  // namespace tensorway::python
