// Whoever waits, works: a thread that waits for a future polls for a while, then parks.

#include <algorithm>

#include "engine/reactor.h"
#include "engine/threads.h"

namespace tensorway {
namespace {

constexpr Clock::duration kCheckInterval = std::chrono::milliseconds(50);

/// Waits that follow each other this closely are a loop. Once it has gone on for so many, the one tick for
/// which traffic may lie unnoticed at its end is cheaper than waking the watcher in each gap.
constexpr Clock::duration kShortGap = std::chrono::microseconds(20);
constexpr std::size_t kLongStreak = 64;
/// So many sends in a row, each this close to the last, are a burst.
constexpr std::size_t kBurst = 4;
constexpr Clock::duration kBurstGap = std::chrono::microseconds(40);

void post_listeners(detail::FutureState& future) {
  using enum detail::FutureState::Run;
  for (auto& [callback, how] : future.listeners) {
    if (how == kOnUnlock) {
      future.engine->defer(std::move(callback));
    } else {
      future.engine->post(how == kAsRelay ? Engine::Queue::kRelays : Engine::Queue::kCallbacks,
                          std::move(callback));
    }
  }
  future.listeners.clear();
}

/// The engine whose step a waiter is running on this thread.
thread_local const Engine* stepping = nullptr;

}  // namespace

bool Engine::in_step() const { return stepping == this; }

bool Engine::wait(detail::FutureState& future, Timeout timeout, InterruptCheck check, Clock::duration slack) {
  refuse_if_inherited();
  const Clock::time_point began = Clock::now();
  const Clock::time_point deadline = timeout ? detail::after(began, *timeout) : Clock::time_point::max();

  struct LoanGuard {
    ~LoanGuard() {
      if (loan.worker == nullptr) return;
      const Lock lock(engine);
      engine.end_loan(loan);
    }
    Engine& engine;
    Loan loan{};
  } guard{*this};
  if (on_own_thread()) {
    const Lock lock(*this);
    guard.loan = lend();
  }

  // Copies can keep a waiter polling for seconds, so even polling goes in slices.
  Clock::time_point next_check = check != nullptr ? began + kCheckInterval : Clock::time_point::max();
  bool polling = true;
  for (Clock::time_point now = began;;) {
    if (polling) {
      polling = poll_for(future, now, std::min(deadline, next_check), slack);
    } else {
      park_for(future, std::min(deadline, next_check));
    }
    if (future.done.load(std::memory_order_acquire)) return true;
    now = Clock::now();
    if (now >= deadline) return false;
    if (now < next_check) continue;
    check();
    next_check = Clock::now() + kCheckInterval;
  }
}

bool Engine::poll_for(const detail::FutureState& future, Clock::time_point now, Clock::time_point until,
                      Clock::duration slack) {
  detail::Backoff backoff(*this);
  backoff.renew(now);
  for (bool first = true, stepped = false;; first = false) {
    Task step;
    {
      const Lock lock(*this);
      if (stepped) --busy_;
      if (stopped_) return false;
      // The newest waiter takes over: its answer is the likeliest to come next.
      if (!first && poller_ != &backoff) return false;
      poller_ = nullptr;
      waiter_expected_ = false;
      send_streak_ = 0;
      if (first) wait_streak_ = now - wait_ended_ < kShortGap + slack ? wait_streak_ + 1 : wait_streak_ / 2;
      if (!future.done.load(std::memory_order_relaxed)) reactor_->poll_hot(now);
      if (future.done.load(std::memory_order_relaxed)) {
        expect_next_wait(now);
        return true;
      }
      if (now >= until) return true;
      if (!steps_.empty()) {
        step = take_step();
      } else if (deferred_.empty() && backoff.spent(now)) {
        backoff.give_up();
        return false;
      }
      poller_ = &backoff;
      poller_is_worker_ = false;
      poller_seen_ = now;
    }
    stepped = static_cast<bool>(step);
    if (stepped) {
      const Engine* outer = std::exchange(stepping, this);
      run(step);
      stepping = outer;
    } else if (!future.done.load(std::memory_order_relaxed)) {
      backoff.pause(now);
    }
    now = Clock::now();
    if (stepped) backoff.renew(now);
  }
}

void Engine::expect_next_wait(Clock::time_point now) {
  wait_ended_ = now;
  wait_streak_ = std::min(wait_streak_, 2 * kLongStreak);
  waiter_expected_ = wait_streak_ >= kLongStreak;
  leased_lately_ |= waiter_expected_;
}

bool Engine::in_burst() {
  if (const detail::Worker* self = current_worker()) return lessee_ == self && runnable_queue() != nullptr;
  // A caller that waits for each answer never gets as far as the clock.
  if (++send_streak_ == 1) return false;
  const Clock::time_point now = Clock::now();
  if (now - std::exchange(last_send_, now) > kBurstGap) send_streak_ = 1;
  if (send_streak_ < kBurst || (lessee_ == nullptr && (poller_ == nullptr || !poller_is_worker_)))
    return false;
  // The watcher's tick bounds the delay, should that thread be held up.
  leased_lately_ = true;
  return ticking_;
}

void Engine::park_for(detail::FutureState& future, Clock::time_point until) {
  detail::Waiter self;
  {
    const Lock lock(*this);
    if (future.done.load(std::memory_order_relaxed)) return;
    future.waiters.push_back(&self);
  }
  self.parker.park(until);
  const Lock lock(*this);
  std::erase(future.waiters, &self);
}

Task Engine::take_step() {
  Task step = std::move(steps_.front());
  steps_.pop_front();
  ++busy_;
  return step;
}

namespace detail {

bool FutureState::wait(Timeout timeout, InterruptCheck check, Clock::duration slack) {
  return engine->wait(*this, timeout, check, slack);
}

void FutureState::on_done(Callback<void()> callback, Run how) {
  // The callback may own the last reference to this state, and may have run before the lock is gone.
  const std::shared_ptr<Engine> owner = engine;
  const Engine::Lock lock(*owner);
  listeners.push_back({std::move(callback), how});
  if (done.load(std::memory_order_relaxed)) post_listeners(*this);
}

void FutureState::finish(Failure outcome) {
  failure = std::move(outcome);
  done.store(true, std::memory_order_release);
  for (Waiter* waiter : waiters) waiter->parker.unpark();
  post_listeners(*this);
}

}  // namespace detail
}  // namespace tensorway
