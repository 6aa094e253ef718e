#include "engine/wake_policy.h"

#include <algorithm>
#include <utility>

namespace tensorway::detail {

void WakePolicy::resume(ThreadState& self, Clock::time_point now) {
  using enum Action;
  if (self.action == kStartWaiting) return wait_began(self, now);
  if (poller_ == &self) {
    poller_ = nullptr;
  } else if (self.is_worker && (self.action == kSpin || self.action == kYield)) {
    self.active = {};  // A waiter took over; spinning beside it would only take a core away.
  }
  if (short_task_thread_ == &self) short_task_thread_ = nullptr;
  if (sleeping_waiter_ == &self) sleeping_waiter_ = nullptr;

  if (self.action == kTask) tasks_are_short_ = now - self.began < tuning_.short_absence;
  if (self.action == kStep || self.action == kTask || self.action == kLongTask) self.active = now;
  if (self.action == kYield) note_yield(self.yielded, now);
  if (self.action == kSleep && self.is_worker) drop_overdue_forecasts(now);
}

void WakePolicy::note_yield(Clock::duration took, Clock::time_point now) {
  core_is_shared_ = took > tuning_.empty_yield;
  // A computing thread got a whole time slice. A sleeper preempts such a thread when its message comes, but a
  // spinner waits for its turn.
  if (took > tuning_.tick) no_spin_until_ = now + std::min(4 * took, tuning_.longest_no_spin);
}

void WakePolicy::drop_overdue_forecasts(Clock::time_point now) {
  last_wakeup_ = now;
  // The worker that woke goes on to poll, which writes the batch.
  batching_since_.reset();
  if (short_task_thread_ != nullptr && now - short_task_thread_->began >= tuning_.tick) {
    short_task_thread_ = nullptr;
    tasks_are_short_ = false;
  }
  if (waiter_away_since_ && now - *waiter_away_since_ >= tuning_.tick) waiter_away_since_.reset();
  if (poller_ != nullptr && now - poller_->began >= tuning_.longest_sleep) poller_ = nullptr;
}

bool WakePolicy::worker_is_near() const {
  return short_task_thread_ != nullptr || (poller_ != nullptr && poller_->is_worker);
}

bool WakePolicy::spun_enough(const ThreadState& self, Clock::time_point now) const {
  const bool sparse = self.is_worker && sparse_since_;
  return now - self.active >= (sparse ? tuning_.spin / tuning_.sparse_divisor : tuning_.spin) ||
         now < no_spin_until_;
}

bool WakePolicy::may_poll(const ThreadState& self, Runnable runnable, Clock::time_point now) const {
  if (poller_ != nullptr) return false;
  if (!self.is_worker) return true;
  if (short_task_thread_ != nullptr || runnable.tasks || runnable.long_tasks) return false;
  return runnable.steps || (!stopping_ && !waiter_away_since_ && !spun_enough(self, now));
}

void WakePolicy::found_traffic(ThreadState& self, Clock::time_point now) {
  if (sparse_since_ && now - *sparse_since_ < tuning_.spin) sparse_since_.reset();
  // Traffic that is not for a waiter must not keep it from handing over to a worker.
  if (self.is_worker || self.action == Action::kSleep) self.active = now;
}

Action WakePolicy::spin_or_yield(const ThreadState& self, Clock::time_point now) const {
  return core_is_shared_ || now - self.active >= tuning_.spin_before_yield ? Action::kYield : Action::kSpin;
}

Action WakePolicy::choose(const ThreadState& self, Runnable runnable, Clock::time_point now) const {
  if (self.is_worker) return choose_for_worker(self, runnable, now);
  // A waiter that was woken for somebody else's request would double the wake-ups of every further one.
  if (poller_ != nullptr || (self.has_slept && runnable.tasks)) return Action::kPark;
  if (runnable.steps) return Action::kStep;
  if (!spun_enough(self, now)) return spin_or_yield(self, now);
  return self.has_slept || sleeping_waiter_ != nullptr || stopping_ ? Action::kPark : Action::kSleep;
}

Action WakePolicy::choose_for_worker(const ThreadState& self, Runnable runnable,
                                     Clock::time_point now) const {
  if (runnable.long_tasks) return Action::kLongTask;
  // One thread gets through short tasks faster than several that fight over them, or over an interpreter.
  if (worker_is_near()) return Action::kSleep;
  if (runnable.steps && poller_ == nullptr && (!runnable.tasks || self.step_is_due)) return Action::kStep;
  if (runnable.tasks) return Action::kTask;
  return may_poll(self, runnable, now) ? spin_or_yield(self, now) : Action::kSleep;
}

void WakePolicy::begin(ThreadState& self, Action action, Runnable runnable, Clock::time_point now) {
  using enum Action;
  const Action last = std::exchange(self.action, action);
  self.began = now;
  if (action == kSpin || action == kYield || action == kStep) poller_ = &self;
  if (action == kStep || action == kTask) self.step_is_due = action == kTask;
  // For a lone task that woke its thread, other traffic is left to the next sleeper. That costs nothing,
  // whereas muting it would cost an alarm and that alarm's wake-up.
  if (action == kTask && tasks_are_short_ && (last != kSleep || runnable.tasks)) short_task_thread_ = &self;
  if (action != kSleep) return;
  if (!self.is_worker) {
    sleeping_waiter_ = &self;
    self.has_slept = true;
  } else if ((last == kSpin || last == kYield) && self.active != Clock::time_point{} &&
             spun_enough(self, now)) {
    sparse_since_ = self.active;
  }
}

Wakeups WakePolicy::wakeups(Runnable runnable) const {
  Wakeups wanted{
      .mute = poller_ != nullptr || short_task_thread_ != nullptr || waiter_away_since_,
      .waiter_listens = sleeping_waiter_ != nullptr,
      .wake_worker = runnable.long_tasks ||
                     (!worker_is_near() && (runnable.tasks || (runnable.steps && poller_ == nullptr))),
      .alarm = last_wakeup_ + tuning_.longest_sleep};
  const auto check_on = [&](Clock::time_point since) {
    wanted.alarm = std::min(wanted.alarm, since + tuning_.tick);
  };
  if (short_task_thread_ != nullptr) check_on(short_task_thread_->began);
  if (waiter_away_since_) check_on(*waiter_away_since_);
  if (batching_since_) check_on(*batching_since_);
  return wanted;
}

void WakePolicy::wait_began(ThreadState& self, Clock::time_point now) {
  const bool in_loop = now - last_wait_ended_ < tuning_.short_absence;
  wait_streak_ = in_loop ? std::min(wait_streak_ + 1, 2 * tuning_.loop_waits) : wait_streak_ / 2;
  waiter_away_since_.reset();
  send_streak_ = 0;
  // The newest waiter takes over from any poller, since its answer is the likeliest to come next.
  poller_ = nullptr;
  self.active = now;
}

void WakePolicy::wait_ended(Clock::time_point now) {
  last_wait_ended_ = now;
  if (wait_streak_ >= tuning_.loop_waits) waiter_away_since_ = now;
}

void WakePolicy::task_blocked(const ThreadState& self) {
  if (short_task_thread_ == &self) short_task_thread_ = nullptr;
}

bool WakePolicy::should_batch(const ThreadState* self, Runnable runnable, Clock::time_point (*now)()) {
  if (self != nullptr) return short_task_thread_ == self && runnable.tasks;
  if (++send_streak_ == 1) return false;
  const Clock::time_point previous = std::exchange(last_send_, now());
  if (last_send_ - previous > tuning_.burst_gap) send_streak_ = 1;
  if (send_streak_ < tuning_.burst_sends || !worker_is_near()) return false;
  if (!batching_since_) batching_since_ = last_send_;
  return true;
}

}  // namespace tensorway::detail
