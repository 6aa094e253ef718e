#pragma once

#include <uv.h>

#include <optional>
#include <vector>

#include "tensorway/backend/io.h"
#include "tensorway/backend/process.h"

namespace tensorway::detail {

/// Every source of events of one engine: a libuv loop, and the pollables in memory. Owned by the progress
/// lock, except for `sleep`.
///
/// The sleeper does not wait on libuv's descriptor directly but on an outer epoll set that holds it, so that
/// a thread which starts to poll can take the sockets away from the sleeper without waking it.
class Reactor {
 public:
  Reactor();
  Reactor(const Reactor&) = delete;
  Reactor& operator=(const Reactor&) = delete;
  ~Reactor() { close(); }

  /// Handles the events that a spinning thread is responsible for; returns whether there were any. Sources
  /// in memory that have been quiet are looked at in some rounds only, so idle peers do not slow a busy one.
  bool poll_hot(Clock::time_point now);
  /// Handles all events.
  bool poll_all(Clock::time_point now);
  /// Lets libuv act on changed watches, which it only does while its loop runs.
  void flush();

  /// Somebody polls, so traffic need not wake the sleeper.
  void mute();
  /// Returns false if an event came before the sleeper could be told about it.
  bool unmute();

  /// Blocks until an event, a `wake` or the time-out. Without the lock, and for one thread at a time.
  void sleep(Clock::duration timeout);
  void wake();

  /// After the last watch is gone and nobody sleeps any more.
  void close();

  // For the classes of backend/io.h.
  uv_loop_t* loop() { return &*loop_; }
  void note_event() { saw_event_ = true; }
  void note_change() { changed_ = true; }
  void count_hot(int change) { hot_watches_ += change; }
  void add(Pollable& source);
  void remove(Pollable& source);
  void rearm() { armed_ = false; }

 private:
  struct Slot {
    Pollable* source = nullptr;
    Clock::time_point lively_until{};
  };

  void run_loop();
  bool poll_sockets();
  bool poll_source(std::size_t index, Clock::time_point now);
  bool sweep(Clock::time_point now);
  void hand_sockets_to_sleeper(bool handed);

  std::optional<uv_loop_t> loop_;
  Fd outer_;
  Fd doorbell_;
  /// A removed source leaves a null behind, since removal may happen during a round.
  std::vector<Slot> pollables_;
  /// The places of those that are polled between two sweeps.
  std::vector<std::size_t> lively_;
  Clock::time_point next_sweep_;
  int hot_watches_ = 0;
  bool saw_event_ = false;
  bool changed_ = false;
  bool sleeper_has_sockets_ = true;
  /// `armed_`: every source is known to be. `disarmed_`: none is.
  bool armed_ = false;
  bool disarmed_ = true;
};

}  // namespace tensorway::detail
