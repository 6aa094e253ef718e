#pragma once

#include <atomic>
#include <cstdint>
#include <thread>

#include "tensorway/backend/engine.h"

namespace tensorway::detail {

/// Where one thread sleeps until another wakes it. A wake-up that comes first is kept.
class Parker {
 public:
  /// May also return early, for no reason.
  void park(Clock::time_point until = Clock::time_point::max());
  /// The caller keeps the parker alive; holding the progress lock does that.
  void unpark();

 private:
  enum State : std::uint32_t { kEmpty, kParked, kWoken };
  std::atomic<std::uint32_t> state_ = kEmpty;
};

/// A thread that has stopped polling for its future.
struct Waiter {
  Parker parker;
};

/// One of the engine's own threads. Owned by the progress lock.
struct Worker {
  explicit Worker(Engine& owner) : engine(owner) {}

  Engine& engine;
  std::thread thread;
  Parker parker;
  bool idle = false;
  /// It was the poller when it last unlocked.
  bool polling = false;
  /// It was woken to take over the watch.
  bool promised = true;

  /// The task that it runs, or ran last.
  Engine::Queue queue = Engine::Queue::kCallbacks;
  std::uint64_t task_serial = 0;
  Clock::time_point task_began;
  std::size_t loans = 0;
  bool in_task = false;
  /// Steps and tasks take turns, so that neither starves the other.
  bool step_is_due = false;
};

/// Paces one thread's polling, and says when it has spun long enough. Owned by that thread.
class Backoff {
 public:
  explicit Backoff(Engine& engine) : engine_(engine) {}

  /// Something happened, so more may follow.
  void renew(Clock::time_point now) { since_ = now; }
  /// These two need the lock.
  [[nodiscard]] bool spent(Clock::time_point now) const;
  void give_up();
  /// Between two polls, without the lock.
  void pause(Clock::time_point now);

 private:
  Engine& engine_;
  Clock::time_point since_;
};

inline void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

/// `now + delay`, without overflow.
inline Clock::time_point after(Clock::time_point now, Clock::duration delay) {
  return delay < Clock::time_point::max() - now ? now + delay : Clock::time_point::max();
}

}  // namespace tensorway::detail
