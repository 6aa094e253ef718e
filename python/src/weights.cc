// The extension behind `tensorway.weights`. It needs no torch. Every method is called under the GIL, and
// releases it for the work.

#include <pybind11/stl.h>

#include <future>

#include "errors.h"
#include "tensorway/weights/publisher.h"
#include "tensorway/weights/subscriber.h"

namespace tensorway::python {
namespace {

using weights::Dims;
using weights::Publisher;
using weights::StopCheck;
using weights::Subscriber;
using weights::Version;

/// The name, the name and width of the type, the whole shape, the box's offset and shape, the memory, and the
/// strides in bytes unless the order is row-major.
using ArrayFields =
    std::tuple<std::string, std::string, std::uint32_t, Dims, Dims, Dims, Buffer, std::optional<Dims>>;

std::vector<weights::Array> arrays_from(const py::list& described) {
  std::vector<weights::Array> arrays;
  arrays.reserve(described.size());
  for (const py::handle fields : described) {
    auto [name, dtype, width, whole, offset, shape, memory, strides] = fields.cast<ArrayFields>();
    if (!strides) strides = weights::row_major_strides(shape, width);
    const auto type = weights::ElementType::named(dtype, width);
    arrays.push_back({{std::move(name), std::move(dtype), type, std::move(whole)},
                      {std::move(offset), std::move(shape)},
                      std::move(memory),
                      std::move(*strides)});
  }
  return arrays;
}

/// Whether this thread runs a signal handler from within a publisher's or subscriber's wait.
thread_local bool in_signal_handler = false;

void run_signal_handlers(InterruptCheck signals) {
  struct Scope {
    bool before = std::exchange(in_signal_handler, true);
    ~Scope() { in_signal_handler = before; }
  } const scope;
  signals();
}

/// A publisher or subscriber that may be closed while other threads are in its methods: their waits end with
/// `Closed`, and the last of them destroys it. Owned by the GIL.
template <typename T>
class Closable {
 public:
  /// `make` returns a `unique_ptr`.
  template <typename Make>
  explicit Closable(const Make& make) {
    const NoGil no_gil;
    std::promise<void> destroyed;
    destroyed_ = destroyed.get_future();
    object_.reset(make().release(), [destroyed = std::move(destroyed)](T* object) mutable {
      delete object;
      destroyed.set_value();
    });
  }
  Closable(const Closable&) = delete;
  Closable& operator=(const Closable&) = delete;
  ~Closable() { close(); }

  /// Calls `body(object, check)` without the GIL. `check` throws on Ctrl-C and after `close`.
  template <typename Body>
  auto run(const Body& body) {
    refuse_if_closed();
    std::shared_ptr<T> shared = object_;
    const StopCheck check = [this, signals = signal_check()] {
      if (signals != nullptr) run_signal_handlers(signals);
      refuse_if_closed();
    };
    const NoGil no_gil;
    const std::shared_ptr<T> object = std::move(shared);
    return body(*object, check);
  }

  /// Null once it is closed.
  [[nodiscard]] const T* get() const { return object_.get(); }

  void close() {
    closed_ = true;
    std::shared_ptr<T> object = std::move(object_);
    // A forked child has none of the threads that the destructor would join.
    if (generation_ != fork_generation()) return static_cast<void>(new std::shared_ptr(std::move(object)));
    const NoGil no_gil;
    object.reset();
    // A handler would wait for the call that it has interrupted.
    if (!in_signal_handler) destroyed_.wait();
  }

 private:
  void refuse_if_closed() const {
    if (generation_ != fork_generation())
      throw Closed("the publisher or subscriber came through a fork; make a new one in this process");
    if (closed_) throw Closed("the publisher or subscriber is closed");
  }

  const std::uint32_t generation_ = fork_generation();
  std::atomic<bool> closed_ = false;
  std::shared_ptr<T> object_;
  std::future<void> destroyed_;
};

/// Binds what publishers and subscribers have in common.
template <typename T>
auto bind_closable(py::module_& module, const char* name,
                   void (T::*set_arrays)(std::vector<weights::Array>, const StopCheck&)) {
  return py::class_<Closable<T>>(module, name)
      .def("set_arrays",
           [set_arrays](Closable<T>& self, const py::list& described) {
             std::vector<weights::Array> arrays = arrays_from(described);
             self.run(
                 [&](T& object, const StopCheck& check) { (object.*set_arrays)(std::move(arrays), check); });
           })
      .def("metrics",
           [](Closable<T>& self) {
             return self.run([](T& object, const StopCheck&) { return object.metrics(); });
           })
      .def("close", &Closable<T>::close);
}

void bind_publisher(py::module_& module) {
  using Self = Closable<Publisher>;
  bind_closable(module, "Publisher", &Publisher::set_sources)
      .def(py::init([](Context& context, const py::list& described, const std::string& url,
                       std::uint32_t rank, std::uint32_t world_size) {
             std::vector<weights::Array> sources = arrays_from(described);
             return std::make_unique<Self>([&] {
               return std::make_unique<Publisher>(context, std::move(sources),
                                                  Publisher::Options{url, rank, world_size});
             });
           }),
           py::keep_alive<1, 2>())
      .def("url",
           [](Self& self) {
             return self.run([](Publisher& publisher, const StopCheck&) { return publisher.url(); });
           })
      .def("finish",
           [](Self& self) {
             self.run([](Publisher& publisher, const StopCheck& check) { publisher.finish(check); });
           })
      .def("publish", [](Self& self, std::optional<Version> version) {
        return self.run(
            [&](Publisher& publisher, const StopCheck& check) { return publisher.publish(version, check); });
      });
}

void bind_subscriber(py::module_& module) {
  using Self = Closable<Subscriber>;
  bind_closable(module, "Subscriber", &Subscriber::set_targets)
      .def(py::init([](Context& context, const py::list& described, const std::string& url, bool in_place) {
             std::vector<weights::Array> targets = arrays_from(described);
             return std::make_unique<Self>(
                 [&] { return std::make_unique<Subscriber>(context, url, std::move(targets), in_place); });
           }),
           py::keep_alive<1, 2>())
      .def("version",
           [](const Self& self) {
             return self.get() != nullptr ? std::optional(self.get()->version()) : std::nullopt;
           })
      .def("update",
           [](Self& self, Version wanted, std::optional<double> seconds) {
             const Timeout timeout = timeout_from_seconds(seconds);
             return self.run([&](Subscriber& subscriber, const StopCheck& check) {
               return subscriber.update(wanted, timeout, check);
             });
           })
      .def("prefetch",
           [](Self& self, Version wanted) {
             return self.run([&](Subscriber& subscriber, const StopCheck& check) {
               return subscriber.prefetch(wanted, check);
             });
           })
      .def("take_warning", [](Self& self) {
        return self.get() != nullptr ? self.run([](Subscriber& subscriber, const StopCheck&) {
          return subscriber.take_warning();
        })
                                     : "";
      });
}

}  // namespace
}  // namespace tensorway::python

PYBIND11_MODULE(_native, module) {
  using namespace tensorway::python;
  import_interpreter();
  py::register_local_exception_translator(translate_error);
  bind_publisher(module);
  bind_subscriber(module);
}
