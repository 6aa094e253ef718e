#pragma once

#include <sys/types.h>

#include <string>

#include "conformance/backends.h"

namespace tensorway::test {

/// A child process that runs peer_main.cc, which describes the arguments. It ends with its parent.
class Peer {
 public:
  /// Returns once the child listens.
  explicit Peer(const Settings& flags, const Settings& settings = {});
  Peer(const Peer&) = delete;
  Peer& operator=(const Peer&) = delete;
  ~Peer();

  [[nodiscard]] const std::string& url() const { return url_; }
  [[nodiscard]] pid_t pid() const { return pid_; }

  /// These return once the signal has taken effect.
  void freeze() const;
  void thaw() const;
  void kill();

  /// Lets the child exit, and returns what it wrote to stderr. Fails the test unless the exit is clean, which
  /// is how a sanitizer's report in the child is noticed.
  std::string finish();

 private:
  [[nodiscard]] std::string errors() const;

  pid_t pid_ = -1;
  /// The child's stdin and stdout.
  int socket_ = -1;
  int errors_ = -1;
  std::string url_;
};

}  // namespace tensorway::test
