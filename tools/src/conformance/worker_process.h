#pragma once

#include <sys/types.h>

#include <optional>
#include <string>
#include <string_view>

#include "tensorway/backend/process.h"
#include "tensorway/future.h"

namespace tensorway::tools {

/// This program again, with a socket for packets as its stdin. Belongs to the main thread, and is killed
/// if that ends.
class WorkerProcess {
 public:
  WorkerProcess();
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;
  ~WorkerProcess();

  /// Throws `PeerLost` if the process dies instead of answering. Kills it and throws `TimedOut` if it is
  /// late.
  std::string ask(std::string_view request, Clock::duration timeout);
  /// Ends its input. Says how it ended, unless that was by exiting with 0, or `ask` has said so.
  std::string stop(Clock::duration timeout);

 private:
  [[nodiscard]] bool await_input(Clock::duration timeout) const;
  /// Kills the process, unless it has ended already, and gives its wait status.
  int reap();

  pid_t pid_ = -1;
  Fd socket_;
};

// For the process itself.

/// Makes the process die with its parent, even while it is stuck.
void become_worker();
/// Nothing at the end of the input.
std::optional<std::string> next_request();
void answer_request(std::string_view answer);

}  // namespace tensorway::tools
