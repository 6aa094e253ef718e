#pragma once

#include <future>
#include <memory>
#include <string>

#include "interpreter.h"
#include "tensorway/torch/detail/server.h"

namespace tensorway::python {

using NamesAndUrls = std::vector<std::pair<std::string, std::string>>;

/// Each worker's place in the list is its id.
std::vector<rpc::WorkerInfo> worker_infos(const NamesAndUrls& group);

/// An agent that serves Python. Used under the GIL, which it releases for every wait. Time-outs are in
/// seconds, and 0 means none.
class Worker {
 public:
  Worker(const std::string& name, Config config, const rpc::AgentOptions& options, double timeout);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  [[nodiscard]] rpc::Agent& agent() { return *agent_; }
  [[nodiscard]] const std::shared_ptr<rpc::Agent>& shared_agent() const { return agent_; }

  py::object call_sync(rpc::WorkerId to, py::handle function, py::handle args, py::handle kwargs,
                       double timeout, py::handle out);
  py::object call_async(rpc::WorkerId to, py::handle function, py::handle args, py::handle kwargs,
                        double timeout, py::handle out);
  py::object remote(rpc::WorkerId to, py::handle function, py::handle args, py::handle kwargs,
                    double timeout);
  py::object stream(rpc::WorkerId to, py::handle function, py::handle args, py::handle kwargs,
                    double timeout);
  /// `name` may be empty. The time-out is only for the callee to confirm it.
  py::object actor(rpc::WorkerId to, py::handle function, py::handle args, py::handle kwargs,
                   const std::string& name, double timeout);

  /// Inside an actor, the actor's own object gives the actor's reference. `unmade` is that object while its
  /// constructor runs.
  rpc::RRef own(py::object value, bool unmade);
  std::size_t collect_cycles(double timeout);
  [[nodiscard]] std::shared_ptr<rpc::detail::Autograd> autograd() const {
    return server_->autograd().shared_from_this();
  }

  /// `callback` gets the name, id, change, incarnation, epoch and reason.
  void on_member_change(py::function callback);
  void introduce(const std::vector<std::string>& urls, double timeout);

  void sync(double timeout);
  void join(double timeout);

  void announce_failure(const std::string& cause, double timeout);

  /// Starts a local shutdown. It runs on a thread of its own, since a handler may hold it up for ever.
  void begin_stop();

  /// Starts that shutdown if need be, and returns whether it ended within `timeout`.
  bool wait_stopped(double timeout);

 private:
  std::shared_ptr<rpc::Agent> agent_;
  std::shared_ptr<rpc::detail::Server> server_;
  std::shared_future<void> stopped_;
};

}  // namespace tensorway::python
