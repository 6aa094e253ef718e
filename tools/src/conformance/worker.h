#pragma once

#include <memory>
#include <string>
#include <vector>

#include "tensorway/conformance/suite.h"

namespace tensorway::tools {

struct Gpus {
  std::size_t count = 0;
  /// Why there are none.
  std::string obstacle{};
};

class WorkerProcess;

/// A child process that does all that touches a backend, so that one which crashes or blocks for ever costs
/// a case and not the run. It dies with this object, or with this process however that ends. Belongs to the
/// main thread.
///
/// Requests throw `Error`: what the child threw, or that it has died or stopped answering.
class Worker {
 public:
  /// `timeout` is what a request may take, unless it has a deadline of its own.
  Worker(const Config& config, Clock::duration timeout);
  ~Worker();

  /// Why the backend cannot work on this machine. Empty if it can.
  std::string diagnose(BackendKind kind, const std::string& name);
  Gpus find_gpus();
  /// Serves the suite from now on, at the first of `urls` that it can listen on. Gives that one with its
  /// port.
  std::string serve(const std::vector<std::string>& urls);
  conformance::Verdict drive(const std::string& url, const std::string& name,
                             const conformance::Options& options);

  /// Has the child close its contexts and exit. Returns what went wrong then, unless a request has reported
  /// it.
  std::string stop();

 private:
  const Clock::duration timeout_;
  const std::unique_ptr<WorkerProcess> process_;
};

/// How long to wait for a request that may take `timeout`: the ends of a case also have to trade verdicts.
Clock::duration with_slack(Clock::duration timeout);

}  // namespace tensorway::tools
