#pragma once

#include "link/frame_link.h"

namespace tensorway::detail {

/// A pipe's heartbeats, and its time-out for a silent peer. Owned by the progress lock.
///
/// Any byte on the control connection is a sign of life, so a heartbeat goes out only when nothing else has.
/// Each names the interval that its sender needs, so the two ends may have different time-outs.
class Heartbeat {
 public:
  Heartbeat(Engine& engine, FrameLink& link, Clock::duration timeout);

  /// Calls `on_silence` once, unless `stop` comes first.
  void start(Task on_silence);
  void stop() { engine_.cancel_timer(timer_); }
  void on_heartbeat(Bytes body);

 private:
  void schedule();
  void tick(Clock::duration waited);
  void beat();

  Engine& engine_;
  FrameLink& link_;
  const Clock::duration timeout_;
  /// The interval at which this end wants the peer's heartbeats.
  const std::chrono::milliseconds needed_;
  /// The shorter of what the two ends need.
  std::chrono::milliseconds interval_;
  Task on_silence_;
  Engine::TimerId timer_;
  /// The link's totals at the last tick.
  std::uint64_t queued_ = 0;
  std::uint64_t received_ = 0;
  /// Sums the planned waits, not the real ones, so that a process which was itself stopped times nobody out.
  Clock::duration silence_{};
};

}  // namespace tensorway::detail
