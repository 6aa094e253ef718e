// The loop of a thread that waits for a future. It polls, then sleeps on the descriptors, so that its answer
// needs no other thread. If another thread does either, it parks until its future is done.

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

#include "engine/reactor.h"
#include "engine/task_pool.h"

namespace tensorway::detail {

/// A blocked thread that `FutureState::finish` has to wake.
struct Waiter {
  bool in_reactor = false;
  /// Otherwise the thread is parked on this futex, for as long as it is zero.
  std::atomic<std::uint32_t> woken = 0;
};

namespace {

constexpr std::chrono::milliseconds kInterruptCheckInterval{50};

/// The engine whose step a waiter is running on this thread.
thread_local const Engine* stepping = nullptr;

void post_listeners(FutureState& future) {
  using enum FutureState::Run;
  for (auto& [callback, how] : future.listeners) {
    if (how == kOnUnlock) {
      future.engine->defer(std::move(callback));
    } else {
      future.engine->post(how == kAsContinuation ? Engine::Queue::kContinuations : Engine::Queue::kCallbacks,
                          std::move(callback));
    }
  }
  future.listeners.clear();
}

}  // namespace

bool EngineCore::in_step() const { return stepping == this; }

bool EngineCore::wait(FutureState& future, Timeout timeout, InterruptCheck check) {
  refuse_if_inherited();
  const Clock::time_point began = Clock::now();
  const Clock::time_point deadline = timeout ? after(began, *timeout) : Clock::time_point::max();

  struct Unblock {
    ~Unblock() {
      if (task.worker == nullptr) return;
      const Lock lock(engine);
      mark_unblocked(task);
    }
    EngineCore& engine;
    BlockedTask task{};
  } unblock{*this};
  if (on_own_thread()) {
    const Lock lock(*this);
    unblock.task = mark_blocked();
  }

  // Steps can keep a waiter polling for seconds, so polling too is interrupted for the check.
  Clock::time_point next_check =
      check != nullptr ? began + kInterruptCheckInterval : Clock::time_point::max();
  ThreadState self;
  bool polling = true;
  for (Clock::time_point now = began;;) {
    if (polling) {
      polling = poll_for(future, self, now, std::min(deadline, next_check));
    } else {
      park_for(future, std::min(deadline, next_check));
    }
    if (future.done.load(std::memory_order_acquire)) return true;
    now = Clock::now();
    if (now >= deadline) return false;
    if (now < next_check) continue;
    check();
    next_check = Clock::now() + kInterruptCheckInterval;
  }
}

bool EngineCore::poll_for(FutureState& future, ThreadState& self, Clock::time_point now,
                          Clock::time_point until) {
  using enum Action;
  const auto done = [&future] { return future.done.load(std::memory_order_relaxed); };
  Waiter sleeper{.in_reactor = true};
  for (Action action = kContinue;; now = Clock::now()) {
    Task step;
    const Engine* outer = nullptr;
    {
      const Lock lock(*this);
      policy_->resume(self, now);
      if (action == kStep) pool_->finish_step();
      if (action == kSleep) std::erase(future.waiters, &sleeper);
      if (stopped_) return false;
      if (!done() && policy_->may_poll(self, {}, now) &&
          (action == kSleep ? reactor_->poll_all(now) : reactor_->poll_hot(now))) {
        policy_->found_traffic(self, now);
      }
      flush();
      if (done()) {
        policy_->wait_ended(now);
        return true;
      }
      action = now < until ? policy_->choose(self, pool_->runnable(), now) : kContinue;
      // Deferred work may complete the future. It may also block, while traffic would wake only this thread.
      if (action == kSleep && (!deferred_.empty() || !disposed_.empty())) action = kContinue;
      policy_->begin(self, action, {}, now);
      if (action == kPark || now >= until) return action != kPark;
      if (action == kStep) {
        step = pool_->start_step();
        // Before unlocking: a deleter that closes the context must not wait for this very step.
        outer = std::exchange(stepping, this);
      }
      if (action == kSleep) future.waiters.push_back(&sleeper);
    }
    if (action == kStep) {
      run(step);
      stepping = outer;
    }
    if ((action == kSpin || action == kYield) && !done()) pause(self, action);
    if (action == kSleep) reactor_->sleep_as_waiter(until);
  }
}

void EngineCore::park_for(FutureState& future, Clock::time_point until) {
  Waiter self;
  {
    const Lock lock(*this);
    if (future.done.load(std::memory_order_relaxed)) return;
    future.waiters.push_back(&self);
  }
  const timespec limit = to_timespec(until.time_since_epoch());
  syscall(SYS_futex, &self.woken, FUTEX_WAIT_BITSET_PRIVATE, 0, &limit, nullptr, FUTEX_BITSET_MATCH_ANY);
  const Lock lock(*this);
  std::erase(future.waiters, &self);
}

bool FutureState::wait(Timeout timeout, InterruptCheck check) {
  return EngineCore::of(*engine).wait(*this, timeout, check);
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
  for (Waiter* waiter : waiters) {
    if (waiter->in_reactor) {
      EngineCore::of(*engine).reactor().wake_waiter();
    } else {
      waiter->woken = 1;
      syscall(SYS_futex, &waiter->woken, FUTEX_WAKE_PRIVATE, 1);
    }
  }
  post_listeners(*this);
}

}  // namespace tensorway::detail
