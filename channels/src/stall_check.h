#pragma once

#include <functional>

#include "tensorway/backend/channel.h"

namespace tensorway::channels {

/// Ends the pipe when a side connection delivers nothing for `peer_timeout_s`. Heartbeats cover only the
/// control connection, and a firewall may cut the other alone. Owned by the progress lock.
class StallCheck {
 public:
  /// `undelivered` gives the bytes that the receiver is waiting for and has not acknowledged. It gives
  /// nothing when there are no sends, which suspends the check until `start`.
  StallCheck(ChannelHost& host, std::function<std::optional<std::size_t>()> undelivered)
      : host_(host), undelivered_(std::move(undelivered)) {}

  void start() {
    if (!std::exchange(running_, true)) schedule(0, 0);
  }
  void stop() { host_.engine().cancel_timer(timer_); }
  void count_written(std::size_t bytes) { written_ += bytes; }

 private:
  static constexpr int kChecksPerTimeout = 8;

  void schedule(std::size_t undelivered, int stalled_checks) {
    const auto check = [this, stalled_checks, before = std::pair(written_, undelivered)] {
      const std::optional<std::size_t> left = undelivered_();
      running_ = left.has_value();
      if (!running_) return;
      const int stalled = *left > 0 && before == std::pair(written_, *left) ? stalled_checks + 1 : 0;
      if (stalled < kChecksPerTimeout) return schedule(*left, stalled);
      host_.fail(PeerLost("the connection for tensors has delivered nothing within peer_timeout_s"));
    };
    timer_ = host_.engine().start_timer(host_.config().peer_timeout / kChecksPerTimeout, check);
  }

  ChannelHost& host_;
  const std::function<std::optional<std::size_t>()> undelivered_;
  std::uint64_t written_ = 0;
  bool running_ = false;
  Engine::TimerId timer_;
};

}  // namespace tensorway::channels
