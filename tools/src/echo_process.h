#pragma once

#include <sys/types.h>

#include <string>

#include "tensorway/config.h"

namespace tensorway::tools {

/// A child process that echoes on loopback. It dies with this object, or with this process however that
/// ends. Make it on the main thread while there is no other, so before any `Context`.
class EchoProcess {
 public:
  explicit EchoProcess(const Config& config);
  EchoProcess(const EchoProcess&) = delete;
  EchoProcess& operator=(const EchoProcess&) = delete;
  ~EchoProcess();

  /// Waits until the child listens. Call it once.
  [[nodiscard]] std::string url() const;

 private:
  std::chrono::milliseconds timeout_;
  pid_t child_ = -1;
  /// Brings one packet from the child: its URL, or why it has none.
  int socket_ = -1;
};

}  // namespace tensorway::tools
