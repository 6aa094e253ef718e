#pragma once

#include <uv.h>

#include <optional>
#include <vector>

#include "engine/socket_reader.h"
#include "engine/wake_policy.h"
#include "tensorway/backend/io.h"
#include "tensorway/backend/process.h"

namespace tensorway::detail {

/// `now + delay`, without overflow.
inline Clock::time_point after(Clock::time_point now, Clock::duration delay) {
  return delay < Clock::time_point::max() - now ? now + delay : Clock::time_point::max();
}

inline timespec to_timespec(Clock::duration duration) {
  const auto seconds = std::chrono::floor<std::chrono::seconds>(duration);
  return {seconds.count(), (duration - seconds).count()};
}

/// Every source of events of one engine: sockets (in a libuv loop), pollables in memory, and timers. Owned by
/// the progress lock, except for `sleep_as_worker` and `sleep_as_waiter`.
///
/// Workers do not sleep on libuv's descriptor directly, but on an outer epoll set that holds it. So a thread
/// that starts to poll can take the sockets away from them without waking any.
class Reactor {
 public:
  Reactor();
  Reactor(const Reactor&) = delete;
  Reactor& operator=(const Reactor&) = delete;
  ~Reactor() { close(); }

  /// Handles the events that a spinning thread is responsible for; returns whether there were any. Sources
  /// in memory that have been quiet are looked at in some rounds only, so idle peers do not slow a busy one.
  bool poll_hot(Clock::time_point now);
  /// Handles the events of all sockets and pollables.
  bool poll_all(Clock::time_point now);
  /// Applies changed watches. libuv does that only in a round of its loop, so this also handles sockets'
  /// events.
  void flush();

  Engine::TimerId start_timer(Clock::time_point when, Task action);
  void cancel_timer(Engine::TimerId& timer);
  void run_timers(Clock::time_point now);

  /// Sets up which events wake whom. Returns false if an event came first, so that it will wake nobody.
  bool arm(const Wakeups& wanted);

  /// Blocks until traffic, the alarm or `wake_worker`, each of which wakes one of the sleeping workers.
  /// Returns whether it was traffic. The kernel has then disarmed the sockets, and `note_sockets_fired` must
  /// follow.
  [[nodiscard]] bool sleep_as_worker() const;
  void note_sockets_fired() { workers_have_sockets_ = false; }
  void wake_worker() const;

  /// Blocks until traffic, `until` or `wake_waiter`. For one thread at a time.
  void sleep_as_waiter(Clock::time_point until) const;
  void wake_waiter() const;

  /// Says that the socket event which is being handled is `reader`'s. After two in a row, a spinning thread
  /// reads that socket directly, and asks epoll only now and then. That spares each message a system call.
  void note_reader(SocketReader& reader) { last_reader_ = &reader; }
  void forget_reader(SocketReader& reader) {
    if (last_reader_ == &reader) last_reader_ = nullptr;
  }

  /// After the last watch is gone and nobody sleeps any more.
  void close();

  // For the classes of backend/io.h.
  uv_loop_t* loop() { return &*loop_; }
  void note_event() {
    saw_event_ = true;
    previous_reader_ = std::exchange(last_reader_, nullptr);
  }
  void note_change() { changed_ = true; }
  void count_hot(int change) { hot_watches_ += change; }
  void add(Pollable& source);
  void remove(Pollable& source);
  void mark_unarmed() { armed_ = false; }

 private:
  struct Slot {
    Pollable* source = nullptr;
    Clock::time_point active_until{};
  };

  bool poll_sockets();
  bool poll_hot_sockets(Clock::time_point now);
  bool poll_source(std::size_t index, Clock::time_point now);
  bool sweep(Clock::time_point now);
  bool arm_pollables();
  void disarm_pollables();

  std::optional<uv_loop_t> loop_;
  Fd outer_;
  Fd worker_doorbell_;
  Fd waiter_doorbell_;
  Fd alarm_;
  /// When `alarm_` fires. It is only ever brought forward, so a cancelled timer costs no system call.
  Clock::time_point alarm_at_ = Clock::time_point::max();
  Map<Engine::TimerId, Task> timers_;
  std::uint64_t last_timer_ = 0;

  /// A removed source leaves a null behind, since removal may happen during a round.
  std::vector<Slot> pollables_;
  /// The indices of the pollables that had traffic lately. Only those are polled between two sweeps.
  std::vector<std::size_t> active_;
  Clock::time_point next_sweep_;
  /// Of the last two socket events; null for one that was no `SocketReader`'s.
  SocketReader* last_reader_ = nullptr;
  const SocketReader* previous_reader_ = nullptr;
  Clock::time_point next_epoll_;
  int hot_watches_ = 0;
  bool saw_event_ = false;
  bool changed_ = false;
  bool workers_have_sockets_ = false;
  /// Whether all pollables are known to be armed, and whether all are known to be disarmed.
  bool armed_ = false;
  bool disarmed_ = true;
};

}  // namespace tensorway::detail
