#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <list>
#include <map>

#include "engine/wake_policy.h"

namespace tensorway::test {

using namespace std::chrono_literals;
using detail::Action;

/// Threads that follow a `WakePolicy` on a fake clock, as the engine's loops do. Each has a core of its own.
class SimulatedEngine {
 public:
  /// From a wake-up until the thread has the lock, and one round of polling.
  static constexpr Clock::duration kWakeTime = 50us;
  static constexpr Clock::duration kPollTime = 10us;

  /// Reading a message queues work of this kind and length, or else completes the wait of `answers`.
  struct Thread;
  struct Message {
    Action work = Action::kTask;
    Clock::duration length{};
    Thread* answers = nullptr;
  };

  struct Thread {
    detail::ThreadState state;
    /// When it next takes the lock. Never, while it sleeps or is parked.
    Clock::time_point due;
    /// For a user's thread, in order: how long it computes before each wait, and how long the answer takes.
    std::deque<std::pair<Clock::duration, Clock::duration>> waits{};
    bool answered = false;
  };

  explicit SimulatedEngine(const detail::Tuning& tuning = {}) : policy_(tuning) { add_worker(); }

  void deliver(Clock::duration delay, Message message) { in_flight_.emplace(now_ + delay, message); }

  void add_user(std::deque<std::pair<Clock::duration, Clock::duration>> waits) {
    threads_.push_back({{}, now_ + waits.front().first, std::move(waits)});
  }

  void run_for(Clock::duration time) {
    for (const Clock::time_point end = now_ + time;;) {
      Thread& thread = *std::ranges::min_element(threads_, {}, &Thread::due);
      const Clock::time_point arrival = in_flight_.empty() ? kNever : in_flight_.begin()->first;
      now_ = std::max(now_, std::min({thread.due, arrival, alarm_, end}));
      if (stalled_since_) longest_stall = std::max(longest_stall, now_ - *stalled_since_);
      if (now_ == end) return;
      if (thread.due <= now_) {
        thread.state.is_worker ? worker_turn(thread) : waiter_turn(thread);
        unlock();
      } else if (arrival <= now_) {
        unread_.emplace_back(now_, in_flight_.extract(in_flight_.begin()).mapped());
        signal_traffic();
      } else {
        alarm_ = kNever;
        wake_worker();
      }
    }
  }

  /// Whether all messages have been handled, all waits have ended, and every worker sleeps.
  [[nodiscard]] bool at_rest() const {
    return in_flight_.empty() && unread_.empty() && !has_work() &&
           std::ranges::all_of(threads_, [](const Thread& thread) {
             return thread.state.is_worker ? thread.state.action == Action::kSleep : thread.waits.empty();
           });
  }

  int wakeups = 0;
  Clock::duration time_spinning{};
  /// The longest that a message lay unread, and that work was queued without any being started.
  Clock::duration longest_unread{};
  Clock::duration longest_stall{};

 private:
  static constexpr Clock::time_point kNever = Clock::time_point::max();

  detail::Runnable runnable() {
    return {!queued_[Action::kStep].empty(), !queued_[Action::kTask].empty(),
            !queued_[Action::kLongTask].empty()};
  }

  [[nodiscard]] bool has_work() const {
    return std::ranges::any_of(queued_, [](const auto& queue) { return !queue.second.empty(); });
  }

  void add_worker() { threads_.push_back({{.is_worker = true, .action = Action::kSleep}, now_ + kWakeTime}); }

  void wake(Thread& thread) {
    if (thread.due != kNever) return;
    thread.due = now_ + kWakeTime;
    ++wakeups;
  }

  Thread* find_sleeper(bool worker) {
    const auto found = std::ranges::find_if(threads_, [worker](const Thread& thread) {
      return thread.state.is_worker == worker && thread.state.action == Action::kSleep;
    });
    return found == threads_.end() ? nullptr : &*found;
  }

  void wake_worker() { wake(*find_sleeper(true)); }

  void signal_traffic() {
    if (!unread_.empty() && !armed_.mute) wake(*find_sleeper(!armed_.waiter_listens));
  }

  void poll(Thread& self) {
    if (!unread_.empty()) policy_.found_traffic(self.state, now_);
    for (const auto& [since, message] : std::exchange(unread_, {})) {
      longest_unread = std::max(longest_unread, now_ - since);
      if (message.answers == nullptr) {
        queued_[message.work].push_back(message.length);
      } else {
        message.answers->answered = true;
        wake(*message.answers);
      }
    }
  }

  void act(Thread& self) {
    const Action action = policy_.choose(self.state, runnable(), now_);
    self.due = kNever;
    if (action == Action::kSpin || action == Action::kYield) {
      self.due = now_ + kPollTime;
      time_spinning += kPollTime;
    } else if (action != Action::kSleep && action != Action::kPark) {
      ASSERT_FALSE(queued_[action].empty());
      ASSERT_TRUE(self.state.is_worker || action == Action::kStep);
      self.due = now_ + queued_[action].front();
      queued_[action].pop_front();
      stalled_since_.reset();
    }
    policy_.begin(self.state, action, runnable(), now_);
    if (find_sleeper(true) == nullptr) add_worker();
  }

  void worker_turn(Thread& self) {
    policy_.resume(self.state, now_);
    if (self.state.action == Action::kSleep || policy_.may_poll(self.state, runnable(), now_)) poll(self);
    act(self);
  }

  void waiter_turn(Thread& self) {
    if (self.state.action == Action::kStartWaiting) deliver(self.waits.front().second, {.answers = &self});
    if (self.state.action != Action::kPark) {
      policy_.resume(self.state, now_);
      if (!self.answered && policy_.may_poll(self.state, {}, now_)) poll(self);
      if (!self.answered) return act(self);
      policy_.wait_ended(now_);
    }
    self.waits.pop_front();
    self.state = {};
    self.answered = false;
    self.due = self.waits.empty() ? kNever : now_ + self.waits.front().first;
  }

  void unlock() {
    armed_ = policy_.wakeups(runnable());
    alarm_ = std::min(alarm_, armed_.alarm);
    if (armed_.wake_worker) wake_worker();
    signal_traffic();
    if (has_work() && !stalled_since_) stalled_since_ = now_;
  }

  detail::WakePolicy policy_;
  Clock::time_point now_{1h};
  Clock::time_point alarm_ = kNever;
  detail::Wakeups armed_;
  std::list<Thread> threads_;
  std::multimap<Clock::time_point, Message> in_flight_;
  std::vector<std::pair<Clock::time_point, Message>> unread_;
  std::map<Action, std::deque<Clock::duration>> queued_;
  std::optional<Clock::time_point> stalled_since_;
};

}  // namespace tensorway::test
