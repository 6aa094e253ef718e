#pragma once

#include <atomic>
#include <list>
#include <mutex>
#include <string>
#include <thread>

#include "pipe/sockets.h"

namespace tensorway::test {

/// Stands for the network: passes on every connection to a loopback port, and keeps what it has seen.
class Relay {
 public:
  explicit Relay(const std::string& target_url);
  ~Relay();

  /// With the target's scheme.
  [[nodiscard]] const std::string& url() const { return url_; }
  /// All bytes so far, one direction of one connection after the other.
  [[nodiscard]] std::string seen();
  /// Flips a bit once this many more bytes have passed.
  void damage_after(std::ptrdiff_t bytes) { until_damage_ = bytes; }

 private:
  void serve(int target_port);
  void forward(int from, int to);

  const Socket door_;
  std::string url_;
  std::atomic<std::ptrdiff_t> until_damage_ = -1;
  std::mutex mutex_;
  std::list<std::string> streams_;
  std::jthread server_;
};

}  // namespace tensorway::test
