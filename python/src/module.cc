#include <pybind11/stl.h>
#include <pybind11/stl/filesystem.h>
#include <torch/csrc/utils/device_lazy_init.h>
#include <torch/csrc/utils/pybind.h>

#include <tuple>

#include "autograd.h"
#include "backend.h"
#include "calls.h"
#include "context_capsule.h"
#include "errors.h"
#include "future.h"
#include "host_buffers.h"
#include "main_module.h"
#include "mesh.h"
#include "pickling.h"
#include "profiling.h"
#include "resumable.h"
#include "rref.h"
#include "serving.h"
#include "stream.h"
#include "tensorway/detail/user_key.h"
#include "tensorway/rpc/detail/actors.h"
#include "tensorway/rpc/status.h"
#include "tensorway/tensorway.h"
#include "tensorway/torch/devices.h"
#include "values.h"
#include "worker.h"

namespace tensorway::python {
namespace {

Config load_config(const std::optional<std::filesystem::path>& file,
                   const std::map<std::string, std::string>& settings) {
  Config config = file ? Config::load(*file) : Config::load();
  for (const auto& [key, text] : settings) config.set(key, text);
  config.validate(builtin_registry());
  return config;
}

using Devices = std::vector<c10::Device>;
using DeviceMaps = std::map<std::string, std::vector<std::pair<c10::Device, c10::Device>>>;

/// `devices` are all of this worker's.
std::unique_ptr<Worker> make_worker(const std::string& name, Config config, std::string url,
                                    std::size_t handler_threads, const Devices& devices,
                                    const DeviceMaps& maps, double timeout) {
  rpc::AgentOptions options{.url = std::move(url), .handler_threads = handler_threads};
  for (const c10::Device device : devices) {
    torch::utils::device_lazy_init(device.type());
    options.devices.push_back(rpc::device_of(device));
    options.runtime = &rpc::torch_runtime(device.type());
  }
  for (const auto& [to, entries] : maps) {
    for (const auto& [source, target] : entries)
      options.device_maps[to][rpc::detail::device_in_map(source)] = rpc::detail::device_in_map(target);
  }
  return std::make_unique<Worker>(name, std::move(config), options, timeout);
}

using Member = std::tuple<std::string, rpc::WorkerId, std::string>;

Member to_member(const rpc::WorkerInfo& info) { return {info.name, info.id, info.url}; }

rpc::WorkerInfo to_info(const Member& member) { return {get<0>(member), get<1>(member), get<2>(member)}; }

std::vector<Member> members(Worker& worker) {
  std::vector<Member> all;
  for (const rpc::WorkerInfo& info : worker.agent().workers()) all.push_back(to_member(info));
  return all;
}

py::object route(Worker& worker, rpc::WorkerId to) {
  const std::optional<PipeInfo> info = worker.agent().pipe_info(to);
  if (!info || info->transport.empty()) return py::none();
  py::list channels;
  for (const ChannelUse& use : info->channels) {
    py::dict unlinked;
    for (const Unlinked& pair : use.unlinked)
      unlinked[py::make_tuple(to_string(pair.source), to_string(pair.target))] = pair.reason;
    channels.append(py::make_tuple(use.name, use.bytes_sent, use.bytes_staged, use.unusable, unlinked));
  }
  return py::make_tuple(info->transport, channels);
}

py::object find_named_actor(Worker& worker, std::string_view name) {
  std::optional<rpc::Reference> actor = rpc::detail::find_actor(worker.agent(), name);
  return actor ? rref_to_python(rpc::detail::RRefAccess::make(std::move(*actor))) : py::none();
}

std::string status(Worker& worker, double timeout) {
  const Clock::duration limit = timeout_from_seconds(timeout).value();
  const NoGil no_gil;
  return rpc::group_status(worker.agent(), limit, signal_check());
}

void bind(py::module_& module) {
  import_interpreter();
  // Global, because these errors also come out of torch's functions. Translators run newest first, so this
  // one also sees what the translator of future.cc throws.
  py::register_exception_translator(translate_error);
  bind_stream(module);
  bind_future(module);
  bind_pickling(module);
  bind_host_buffers(module);
  bind_main_module(module);
  bind_values(module);
  bind_calls(module);
  bind_serving(module);
  bind_resumable(module);
  bind_rref(module);
  bind_autograd(module);
  bind_profiling(module);

  py::class_<Config>(module, "Config")
      .def(py::init(&load_config))
      .def_readonly("interface", &Config::interface)
      .def_readwrite("secret", &Config::secret)
      .def("accept_status_key",
           [](Config& config) { config.status_secret = tensorway::detail::status_secret(); });

  py::class_<Worker>(module, "Worker")
      .def(py::init(&make_worker))
      .def("url", [](Worker& worker) { return worker.agent().url(); })
      .def("on_member_change", &Worker::on_member_change)
      .def("start",
           [](Worker& worker, const NamesAndUrls& group) { worker.agent().start(worker_infos(group)); })
      .def("start_as", [](Worker& worker, const Member& self) { worker.agent().start({to_info(self)}); })
      .def("extend",
           [](Worker& worker, const std::vector<Member>& others) {
             for (const Member& other : others) worker.agent().extend({to_info(other)});
           })
      .def("start_open", [](Worker& worker, rpc::WorkerId id) { worker.agent().start_open(id); })
      .def("introduce", &Worker::introduce)
      .def("members", members)
      .def("member",
           [](Worker& worker, const std::string& name) { return to_member(worker.agent().worker(name)); })
      .def("member", [](Worker& worker, rpc::WorkerId id) { return to_member(worker.agent().worker(id)); })
      .def("call_sync", &Worker::call_sync, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
           py::arg("out") = py::none())
      .def("call_async", &Worker::call_async, py::arg(), py::arg(), py::arg(), py::arg(), py::arg(),
           py::arg("out") = py::none())
      .def("context", [](Worker& worker) { return context_to_capsule(worker.agent().context()); })
      .def("remote", &Worker::remote)
      .def("stream", &Worker::stream)
      .def("actor", &Worker::actor)
      .def("find_actor", find_named_actor)
      .def("release_actor",
           [](Worker& worker, std::string_view name) {
             return rpc::detail::release_actor(worker.agent(), name);
           })
      .def("status", status)
      .def("own", &Worker::own)
      .def("collect_cycles", &Worker::collect_cycles)
      .def("autograd", &Worker::autograd)
      .def("route", route)
      .def("sync", &Worker::sync)
      .def("join", &Worker::join)
      .def("announce_failure", &Worker::announce_failure)
      .def("begin_stop", &Worker::begin_stop)
      .def("wait_stopped", &Worker::wait_stopped);
  bind_backend(module);
  bind_mesh(module);

  module.def("url_towards", [](const Config& config, const std::string& host) {
    const NoGil no_gil;
    return listen_url(config, address_towards(host));
  });
  module.def("format_status", rpc::format_status);
  module.def("user_key", [] {
    const NoGil no_gil;
    const tensorway::detail::UserKey key = tensorway::detail::load_user_key();
    return std::pair(key.file.string(), key.text);
  });
  module.def("in_handler", [] { return interpreter->in_agent_thread(); });
  module.def("interrupt_handlers", [] { interpreter->interrupt_agent_threads(); });
  module.def("lock_out_agent_threads", [] { interpreter->lock_out_agent_threads(); });
}

}  // namespace
}  // namespace tensorway::python

PYBIND11_MODULE(_native, module) { tensorway::python::bind(module); }
