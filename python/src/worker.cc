#include "worker.h"

#include <array>
#include <chrono>
#include <thread>

#include "calls.h"
#include "cycle_tracer.h"
#include "future.h"
#include "rref.h"
#include "serving.h"
#include "stream.h"
#include "tensorway/rpc/detail/actors.h"
#include "tensorway/tensorway.h"
#include "tensorway/torch/detail/seconds.h"
#include "values.h"

namespace tensorway::python {
namespace {

using rpc::detail::to_timeout;

void wait_for_room_without_gil(const Future<void>& room) {
  const NoGil no_gil;
  wait_for_room(room);
}

}  // namespace

std::vector<rpc::WorkerInfo> worker_infos(const NamesAndUrls& group) {
  std::vector<rpc::WorkerInfo> workers;
  workers.reserve(group.size());
  for (const auto& [name, url] : group)
    workers.push_back({.name = name, .id = static_cast<rpc::WorkerId>(workers.size()), .url = url});
  return workers;
}

Worker::Worker(const std::string& name, Config config, const rpc::AgentOptions& options, double timeout) {
  agent_ = std::make_shared<rpc::Agent>(name, builtin_registry(), std::move(config), options);
  agent_->set_tracer(python_tracer());
  server_ = serve_calls(*agent_, to_timeout(timeout));
}

Worker::~Worker() {
  const NoGil no_gil;
  agent_.reset();
}

py::object Worker::call_sync(rpc::WorkerId to, py::handle function, py::handle args, py::handle kwargs,
                             double timeout, py::handle out) {
  const SendOptions options{.timeout = to_timeout(timeout), .wait_for_room = wait_for_room};
  Request request = make_request(function, args, kwargs, server_->max_nesting());
  request.unencoded.out = targets_from_python(out);
  request.unencoded.skip_snapshot = true;
  // Keeps the tensors until the GIL is back, since freeing one that wraps NumPy's memory needs it.
  const std::vector<at::Tensor> sent = request.unencoded.tensors;
  rpc::Delivery delivery{.details = request.details()};
  rpc::PendingCall call;
  {
    const NoGil no_gil;
    call = rpc::detail::call(
        *agent_, to, std::move(request.unencoded), options,
        [&] { return "rpc_sync#" + profile_label(function); }, std::move(delivery));
    rpc::detail::wait_or_reclaim(*agent_, call, signal_check());
  }
  return response_value(rpc::detail::decode_response(call.result.get()), request.style);
}

py::object Worker::call_async(rpc::WorkerId to, py::handle function, py::handle args, py::handle kwargs,
                              double timeout, py::handle out) {
  // The GIL is kept for the send: getting it back from a busy thread takes milliseconds.
  const SendOptions options{.timeout = to_timeout(timeout), .wait_for_room = wait_for_room_without_gil};
  Request request = make_request(function, args, kwargs, server_->max_nesting());
  request.unencoded.out = targets_from_python(out);
  const auto label = [&] { return "rpc_async#" + profile_label(function); };
  rpc::Delivery delivery{.details = request.details()};
  return make_future(
      rpc::detail::call(*agent_, to, std::move(request.unencoded), options, label, std::move(delivery)),
      request.style, agent_->borrow());
}

py::object Worker::remote(rpc::WorkerId to, py::handle function, py::handle args, py::handle kwargs,
                          double timeout) {
  const SendOptions options{.timeout = to_timeout(timeout), .wait_for_room = wait_for_room_without_gil};
  Request request = make_request(function, args, kwargs, server_->max_nesting(), Runs::kForRRef);
  const auto label = [&] { return "remote#" + profile_label(function); };
  const rpc::detail::CallDetails details = request.details();
  return rref_to_python(
      rpc::detail::remote(*agent_, to, std::move(request.unencoded), options, label, details));
}

py::object Worker::stream(rpc::WorkerId to, py::handle function, py::handle args, py::handle kwargs,
                          double timeout) {
  const SendOptions options{.timeout = to_timeout(timeout), .wait_for_room = wait_for_room_without_gil};
  Request request = make_request(function, args, kwargs, server_->max_nesting(), Runs::kInPython);
  const auto label = [&] { return "rpc_stream#" + profile_label(function); };
  rpc::Delivery delivery{.details = request.details()};
  delivery.details.streams = true;
  return make_stream(
      rpc::detail::call(*agent_, to, std::move(request.unencoded), options, label, std::move(delivery)),
      agent_->borrow());
}

py::object Worker::actor(rpc::WorkerId to, py::handle function, py::handle args, py::handle kwargs,
                         const std::string& name, double timeout) {
  const Timeout limit = to_timeout(timeout);
  if (PyCallable_Check(function.ptr()) == 0)
    throw py::type_error(std::string("cls must be a class, not ") + Py_TYPE(function.ptr())->tp_name);
  Request request = make_request(function, args, kwargs, server_->max_nesting(), Runs::kInPython);
  const auto label = [&] { return "actor#" + request.function; };
  const rpc::detail::CallDetails details{
      .function = request.function, .role = rpc::detail::CallDetails::Role::kConstructor, .actor_name = name};
  rpc::RRef rref = rpc::detail::remote(*agent_, to, std::move(request.unencoded),
                                       {.wait_for_room = wait_for_room_without_gil}, label, details);
  if (!name.empty()) {
    const NoGil no_gil;
    rpc::detail::RRefAccess::check(rref);
    rpc::detail::confirm_actor_name(rpc::detail::RRefAccess::reference(rref), name, limit, signal_check());
  }
  return rref_to_python(std::move(rref));
}

rpc::RRef Worker::own(py::object value, bool unmade) {
  if (std::optional<rpc::Reference> actor = rpc::detail::current_actor(*agent_)) {
    const Future<rpc::SharedValue> made = actor->value();
    const auto* held =
        made.done() && !made.failure() ? dynamic_cast<const PythonRRefValue*>(made.get().get()) : nullptr;
    if (held != nullptr ? held->value().is(value) : unmade)
      return rpc::detail::RRefAccess::make(std::move(*actor));
  }
  return rpc::detail::RRefAccess::make(
      agent_->own(std::make_shared<PythonRRefValue>(std::move(value), agent_->streams())));
}

std::size_t Worker::collect_cycles(double timeout) {
  const Timeout limit = to_timeout(timeout);
  const NoGil no_gil;
  return agent_->collect_cycles(limit, signal_check());
}

void Worker::on_member_change(py::function callback) {
  agent_->on_member_change(
      [held = std::make_shared<GilSafeObject>(std::move(callback))](const rpc::MemberEvent& event) {
        constexpr std::array kChanges{"joined", "left", "lost", "returned", "restarted"};
        run_user_code([&] {
          call(held->get(), {py::str(event.worker.name), py::int_(event.worker.id),
                             py::str(kChanges.at(static_cast<std::size_t>(event.change))),
                             py::int_(event.incarnation), py::int_(event.epoch), py::bytes(event.reason)});
        });
      });
}

void Worker::introduce(const std::vector<std::string>& urls, double timeout) {
  const Timeout limit = to_timeout(timeout);
  const NoGil no_gil;
  agent_->introduce(urls, limit, signal_check());
}

void Worker::sync(double timeout) {
  const Timeout limit = to_timeout(timeout);
  const NoGil no_gil;
  agent_->sync(limit, signal_check());
}

void Worker::join(double timeout) {
  const Timeout limit = to_timeout(timeout);
  const NoGil no_gil;
  agent_->join(limit, signal_check());
}

void Worker::announce_failure(const std::string& cause, double timeout) {
  const Clock::duration limit = to_timeout(timeout).value_or(Clock::duration());
  const NoGil no_gil;
  agent_->announce_failure(cause, limit);
}

void Worker::begin_stop() {
  if (stopped_.valid()) return;
  std::packaged_task<void()> stop([agent = agent_] { agent->shutdown(); });
  stopped_ = stop.get_future();
  std::thread(std::move(stop)).detach();
}

bool Worker::wait_stopped(double timeout) {
  begin_stop();
  const std::shared_future<void> stopped = stopped_;
  const Timeout limit = to_timeout(timeout);
  const Clock::time_point began = Clock::now();
  const NoGil no_gil;
  while (stopped.wait_for(std::chrono::milliseconds(50)) != std::future_status::ready) {
    if (limit && Clock::now() - began >= *limit) return false;
    if (const InterruptCheck check = signal_check()) check();
  }
  stopped.get();
  return true;
}

}  // namespace tensorway::python
