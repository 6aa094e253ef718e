// The extension behind the package `tensorway` itself. It needs no torch, to build or to load.
// Every method is called under the GIL, and time-outs are in seconds.

#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>

#include <atomic>
#include <future>
#include <thread>

#include "../context_capsule.h"
#include "../errors.h"
#include "memory.h"
#include "streams.h"
#include "tensorway/backend/wire.h"
#include "tensorway/detail/metrics.h"
#include "tensorway/detail/storage_hold.h"
#include "tensorway/tensorway.h"
#include "torch_storage.h"

namespace tensorway::python {
namespace {

constexpr std::chrono::seconds kExitGrace{2};
std::atomic<int> running_callbacks = 0;

using Seconds = std::optional<double>;
using Buffers = std::vector<Buffer>;

SendOptions send_options(Seconds timeout) {
  const auto wait = [](const Future<void>& room) {
    const InterruptCheck check = signal_check();
    const NoGil no_gil;
    room.wait(check);
  };
  return {.timeout = timeout_from_seconds(timeout), .wait_for_room = wait};
}

template <typename T>
void bind_signal(py::module_& module, const char* name) {
  py::class_<Future<T>>(module, name, py::module_local())
      .def("done", &Future<T>::done)
      .def("wait",
           [](const Future<T>& future, Seconds timeout) {
             const bool done = wait_without_gil(future, timeout);
             run_deferred_decrefs();
             return done;
           })
      .def("take", [](Future<T> future) { return std::move(future).get(); })
      .def("on_done", [](const Future<T>& future, py::function callback) {
        future.on_done([held = callback.release()](const Future<T>& /*done*/) {
          // Before the wait for the GIL, which never ends for a thread that is locked out.
          ++running_callbacks;
          const UserCodeScope scope;
          run_deferred_decrefs();
          try {
            call(py::reinterpret_steal<py::object>(held));
          } catch (py::error_already_set& error) {
            error.discard_as_unraisable("a future's callback");
          }
          --running_callbacks;
        });
      });
}

std::pair<Future<void>, Future<void>> result_and_release(const Operation<void>& operation) {
  return {operation.result, operation.released};
}

py::dict histogram_to_python(const Histogram& histogram) {
  using Real = std::chrono::duration<double>;
  py::dict buckets;
  std::uint64_t count = 0;
  for (std::size_t bucket = 0; bucket < Histogram::kBuckets; ++bucket) {
    const bool last = bucket + 1 == Histogram::kBuckets;
    buckets[py::float_(last ? Py_HUGE_VAL : Real(Histogram::bound(bucket)).count())] = count +=
        histogram.counts[bucket];
  }
  return py::dict(py::arg("count") = count, py::arg("sum") = Real(histogram.sum).count(),
                  py::arg("buckets") = buckets);
}

py::dict metrics_to_python(const PeerMetrics& peer) {
  const auto type_name = [](DeviceType type) { return type == DeviceType::kCpu ? "cpu" : "cuda"; };
  py::list routes;
  for (const Route& route : peer.routes) {
    routes.append(
        py::dict(py::arg("source") = type_name(route.source), py::arg("target") = type_name(route.target),
                 py::arg("min_bytes") = route.min_bytes, py::arg("channel") = route.channels.at(0)));
  }
  py::dict channels;
  for (const auto& [name, channel] : peer.channels) {
    const py::dict numbers(py::arg("latency") = histogram_to_python(channel.latency));
    for (const auto& field : detail::kChannelFields) numbers[field.name] = channel.*field.value;
    channels[py::str(name)] = numbers;
  }
  py::dict all(py::arg("transport") = peer.transport, py::arg("routes") = routes,
               py::arg("channels") = channels,
               py::arg("call_latency") = histogram_to_python(peer.call_latency));
  for (const auto& field : detail::kPeerFields) all[field.name] = peer.*field.value;
  return all;
}

Buffer allocate(Context& context, std::size_t size, Gpu gpu) {
  return gpu ? allocate_on_gpu(context, size, *gpu) : context.allocate(size);
}

/// Each range is the exposed buffer and an offset, a local buffer and an offset, and the size. The caller has
/// checked the local bounds.
Future<Transfer> prepare(Context& context, std::string_view handle, bool put, const Buffers& buffers,
                         const std::vector<std::array<std::size_t, 5>>& ranges, Seconds timeout) {
  std::vector<Piece> pieces;
  pieces.reserve(ranges.size());
  for (const auto& [remote, remote_offset, local, offset, size] : ranges) {
    Buffer& part = pieces.emplace_back(Piece{remote, remote_offset, buffers.at(local)}).local;
    part.data = part.bytes().data() + offset;
    part.size = size;
  }
  return context.prepare(handle, put ? Direction::kPut : Direction::kGet, pieces, send_options(timeout));
}

/// Closing waits for the callbacks. One that does not end in time is left behind, as a daemon thread is.
void close_at_exit(const py::object& self) {
  std::packaged_task<void()> close([&context = self.cast<Context&>()] { context.close(); });
  const std::future<void> closed = close.get_future();
  self.inc_ref();
  std::thread(std::move(close)).detach();
  const NoGil no_gil;
  while (closed.wait_for(kExitGrace) != std::future_status::ready && running_callbacks == 0) {
  }
}

void bind_context(py::module_& module) {
  py::class_<Context>(module, "Context")
      .def(py::init([](const std::optional<std::filesystem::path>& file,
                       const std::map<std::string, std::string>& settings) {
        Config config = file ? Config::load(*file) : Config::load();
        for (const auto& [key, text] : settings) config.set(key, text);
        return Context(builtin_registry(), std::move(config));
      }))
      .def(py::init(&context_from_capsule))
      .def("listen", &Context::listen, py::call_guard<NoGil>())
      .def("connect", &Context::connect)
      .def("allocate", allocate)
      .def("expose",
           [](Context& context, Buffers buffers, bool writable) {
             return context.expose(std::move(buffers), writable ? Access::kReadWrite : Access::kReadOnly);
           })
      .def("prepare", prepare)
      .def("metrics",
           [](const Context& context) {
             py::dict peers;
             for (const PeerMetrics& peer : context.metrics())
               peers[decode_leniently(peer.peer)] = metrics_to_python(peer);
             return peers;
           })
      .def("prometheus",
           [](const Context& context) { return decode_leniently(to_prometheus(context.metrics())); })
      .def("empty_cache", &Context::empty_cache, py::call_guard<NoGil>())
      .def("close_at_exit", close_at_exit)
      .def("close", &Context::close, py::call_guard<NoGil>());
}

void bind_pipes(py::module_& module) {
  py::class_<Listener>(module, "Listener")
      .def("url", &Listener::url)
      .def("accept", [](Listener& listener) { return listener.accept(); })
      .def("close", &Listener::close);
  py::class_<Descriptor>(module, "Descriptor")
      .def("metadata",
           [](const Descriptor& descriptor) { return py::bytes(chars_of(descriptor.metadata())); })
      .def("buffers", [](const Descriptor& descriptor) {
        std::vector<std::pair<std::size_t, Gpu>> buffers;
        for (const BufferInfo& info : descriptor.buffers())
          buffers.emplace_back(info.size, info.target.is_cpu() ? Gpu() : info.target.index);
        return buffers;
      });
  py::class_<Pipe>(module, "Pipe")
      .def("send",
           [](Pipe& pipe, std::string_view metadata, const Buffers& buffers, Seconds timeout) {
             return result_and_release(
                 pipe.send(std::as_bytes(std::span(metadata)), buffers, send_options(timeout)));
           })
      .def("next", [](Pipe& pipe) { return pipe.next(); })
      .def("receive",
           [](Pipe& pipe, Descriptor& descriptor, const Buffers& targets) {
             for (const Buffer& target : targets) detail::note_write(target.owner);
             return result_and_release(pipe.receive(std::move(descriptor), targets));
           })
      .def("stop_receiving", &Pipe::stop_receiving)
      .def("close", &Pipe::close);
}

void bind_one_sided(py::module_& module) {
  py::class_<Notice>(module, "Notice").def("fields", [](const Notice& notice) {
    return py::make_tuple(decode_leniently(notice.peer), py::bytes(notice.text));
  });
  py::class_<Exposure>(module, "Exposure")
      .def("handle", &Exposure::handle)
      .def("next_notice", [](Exposure& exposure) { return exposure.next_notice(); })
      .def("revoke", &Exposure::revoke);
  py::class_<Transfer>(module, "Transfer")
      .def("post",
           [](const Transfer& transfer, std::string_view notice, Seconds timeout, const py::list& targets) {
             note_writes(targets);
             return result_and_release(transfer.post(notice, send_options(timeout)));
           });
}

}  // namespace
}  // namespace tensorway::python

PYBIND11_MODULE(_core, module) {
  using namespace tensorway;
  using namespace tensorway::python;
  py::register_local_exception_translator(translate_error);
  module.attr("__version__") = TENSORWAY_VERSION;
  const py::object main_thread = py::module_::import("threading").attr("main_thread")();
  interpreter = make_interpreter_state(main_thread.attr("ident").cast<unsigned long>());
  module.attr("interpreter_state") = py::capsule(interpreter, kInterpreterCapsule);
  module.def("interface_with", interface_with);
  bind_memory(module);
  bind_torch_storage(module);
  bind_signal<void>(module, "Signal");
  bind_signal<Pipe>(module, "PipeSignal");
  bind_signal<Descriptor>(module, "DescriptorSignal");
  bind_signal<Notice>(module, "NoticeSignal");
  bind_signal<Transfer>(module, "TransferSignal");
  bind_context(module);
  bind_streams(module);
  bind_pipes(module);
  bind_one_sided(module);
}
