#pragma once

#include <cstdint>

#include "tensorway/future.h"

namespace tensorway::detail {

/// Every constant of the policy. docs/performance.md says what each rule is worth.
struct Tuning {
  /// How long a thread polls without finding work before it sleeps: `Config::spin`.
  Clock::duration spin = std::chrono::milliseconds(1);
  /// A worker polls for only this fraction of `spin` while traffic is sparse.
  int sparse_divisor = 8;

  /// A task, or a gap between two waits, is short if it ends within this time. Waiting for it then costs less
  /// than waking another thread.
  Clock::duration short_absence = std::chrono::microseconds(100);
  /// The longest that traffic stays unnoticed because a thread was wrongly expected back.
  Clock::duration tick = std::chrono::milliseconds(1);
  /// After this many waits with short gaps, workers leave the polling to that thread between its waits too.
  /// The count is high, so that the tick which the loop's end may cost is small beside the wake-ups that it
  /// saves.
  std::uint32_t loop_waits = 64;

  /// This many sends in a row, each within `burst_gap` of the last, are a burst.
  std::uint32_t burst_sends = 4;
  Clock::duration burst_gap = std::chrono::microseconds(40);

  /// A peer with a core of its own answers a small message well within this time; after it a poller yields.
  Clock::duration spin_before_yield = std::chrono::microseconds(30);
  /// A yield that takes longer let another thread run.
  Clock::duration empty_yield = std::chrono::microseconds(3);
  /// Nobody polls for at most this long after a yield that took more than a tick.
  Clock::duration longest_no_spin = std::chrono::milliseconds(50);

  /// A worker wakes at least this often, and replaces a poller that has been stuck in a deleter for as long.
  /// So a timer that is further off needs no system call to start.
  Clock::duration longest_sleep = std::chrono::milliseconds(100);
};

/// The kinds of work that could start now. Aligned, so that it is returned in a register without a stall.
struct alignas(4) Runnable {
  bool steps = false;
  /// Callbacks and handlers, which may be short.
  bool tasks = false;
  /// Copies and blocking work, which never are.
  bool long_tasks = false;
};

/// What a thread does when it next unlocks.
enum class Action : std::uint8_t {
  /// The initial value for a waiter.
  kStartWaiting,
  /// Locks again at once, so that deferred work is done before it sleeps.
  kContinue,
  kSpin,
  kYield,
  kStep,
  kTask,
  kLongTask,
  /// Blocks on the descriptors.
  kSleep,
  /// A waiter blocks until another thread completes its future.
  kPark,
};

/// What the policy knows about one worker, or about one waiter for the length of its wait.
struct ThreadState {
  bool is_worker = false;
  Action action = Action::kStartWaiting;
  /// When the action began.
  Clock::time_point began{};
  /// When it last found work. It polls for a while from then.
  Clock::time_point active{};
  /// How long its last yield took. The thread sets this itself.
  Clock::duration yielded{};
  /// Steps and tasks take turns, so that neither starves the other.
  bool step_is_due = false;
  /// A waiter sleeps on the descriptors only once.
  bool has_slept = false;
};

/// What must hold when the lock is released.
struct Wakeups {
  /// A thread polls or is expected to, so traffic need not wake anybody.
  bool mute = false;
  /// Traffic is to wake the sleeping waiter, and not a worker.
  bool waiter_listens = false;
  bool wake_worker = false;
  /// A worker must wake by then.
  Clock::time_point alarm;
};

/// Decides which threads poll, work and sleep. It reads no clock, takes no lock and makes no system call, so
/// tests/core/wake_policy_test.cc can run it through seeded schedules. Owned by the progress lock.
///
/// Each time that a thread has locked, it calls `resume`, polls if `may_poll` allows it, asks `choose` for an
/// action, and reports that action by `begin`. Whoever unlocks carries out `wakeups`.
class WakePolicy {
 public:
  explicit WakePolicy(const Tuning& tuning) : tuning_(tuning) {}

  /// `self` has finished its action.
  void resume(ThreadState& self, Clock::time_point now);
  [[nodiscard]] bool may_poll(const ThreadState& self, Runnable runnable, Clock::time_point now) const;
  /// The poll of `self`, or the one after its sleep, handled traffic.
  void found_traffic(ThreadState& self, Clock::time_point now);
  [[nodiscard]] Action choose(const ThreadState& self, Runnable runnable, Clock::time_point now) const;
  /// `runnable` is what is left without the work that `self` has taken.
  void begin(ThreadState& self, Action action, Runnable runnable, Clock::time_point now);
  [[nodiscard]] Wakeups wakeups(Runnable runnable) const;

  /// A waiter's future is done. In place of `begin`.
  void wait_ended(Clock::time_point now);
  /// The task of `self` waits for something, so the thread will not be back soon.
  void task_blocked(const ThreadState& self);
  /// A worker, or a user's thread if `self` is null, sends a small message. Returns whether to batch it.
  /// `now` is a function, since a caller that waits for each answer should not pay for the clock.
  bool should_batch(const ThreadState* self, Runnable runnable, Clock::time_point (*now)());

  /// From now on workers poll only for steps.
  void stop() { stopping_ = true; }
  [[nodiscard]] bool stopping() const { return stopping_; }

 private:
  [[nodiscard]] Action choose_for_worker(const ThreadState& self, Runnable runnable,
                                         Clock::time_point now) const;
  [[nodiscard]] Action spin_or_yield(const ThreadState& self, Clock::time_point now) const;
  [[nodiscard]] bool spun_enough(const ThreadState& self, Clock::time_point now) const;
  [[nodiscard]] bool worker_is_near() const;
  void wait_began(ThreadState& self, Clock::time_point now);
  void note_yield(Clock::duration took, Clock::time_point now);
  void drop_overdue_forecasts(Clock::time_point now);

  const Tuning tuning_;

  /// The one thread that spins and starts steps. One that it has replaced may still be finishing a step.
  const ThreadState* poller_ = nullptr;
  /// A worker in a task that is expected to be short. It stands in for the poller, so that one thread serves
  /// a stream of short calls.
  const ThreadState* short_task_thread_ = nullptr;
  /// The one waiter that sleeps on the descriptors.
  const ThreadState* sleeping_waiter_ = nullptr;
  /// When a thread that waits in a loop left its last wait. Empty if no such thread is expected back.
  std::optional<Clock::time_point> waiter_away_since_;
  /// When the oldest message that may still be waiting in a batch was sent.
  std::optional<Clock::time_point> batching_since_;
  Clock::time_point last_wakeup_;

  /// Whether the last task was short, which is taken as the forecast for the next.
  bool tasks_are_short_ = true;
  /// Set when a worker's spin finds nothing. Cleared when traffic comes that a full spin would have caught.
  std::optional<Clock::time_point> sparse_since_;
  /// Whether the last yield let another thread run, which may be the very one whose answer is awaited.
  bool core_is_shared_ = false;
  Clock::time_point no_spin_until_;
  std::uint32_t wait_streak_ = 0;
  Clock::time_point last_wait_ended_;
  std::uint32_t send_streak_ = 0;
  Clock::time_point last_send_;
  bool stopping_ = false;
};

}  // namespace tensorway::detail
