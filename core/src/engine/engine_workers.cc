// The engine's own threads: leader/followers over polling, steps and tasks.

#include <pthread.h>

#include <algorithm>

#include "engine/reactor.h"
#include "engine/threads.h"

namespace tensorway {
namespace {

using namespace std::chrono_literals;
using detail::Worker;

/// A task that ends sooner is cheaper to wait for than waking another thread would be.
constexpr Clock::duration kShortTask = 100us;
/// How often the watcher looks at a lease, and the age at which it takes one back.
constexpr Clock::duration kTick = 1ms;
constexpr Clock::duration kLongestLease = 300us;
/// A poller that has been away for this long is stuck in a deleter.
constexpr Clock::duration kLongestAbsence = 20ms;
/// Also spares a new timer that is further off from waking the watcher.
constexpr Clock::duration kLongestSleep = 100ms;
/// Callbacks that have held all their threads for this long may be waiting for one that is still queued.
constexpr Clock::duration kLongestStall = 100ms;

thread_local Worker* this_worker = nullptr;

}  // namespace

Worker* Engine::current_worker() const {
  return this_worker != nullptr && &this_worker->engine == this ? this_worker : nullptr;
}

bool Engine::on_own_thread() const { return current_worker() != nullptr; }

void Engine::work(Worker& self) {
  pthread_setname_np(pthread_self(), "tensorway");
  this_worker = &self;
  detail::Backoff backoff(*this);
  Action action = Action::kIdle;
  while (action != Action::kExit) {
    Task next;
    Clock::time_point now;
    Clock::duration nap{};
    {
      const Lock lock(*this);
      now = Clock::now();
      if (action == Action::kStep || action == Action::kTask) {
        --busy_;
        backoff.renew(now);
      }
      if (action == Action::kTask) finish_task(self, now);
      if (action == Action::kWatch && finish_watch(now)) backoff.renew(now);
      if (std::exchange(self.promised, false)) watch_ = Watch::kVacant;
      action = choose(self, backoff, now, next);
      nap = watch_until_ - now;
    }
    if (next) run(next);
    // A task that forked comes back here in the child, which has no engine to go on with.
    if (inherited()) _exit(0);
    if (action == Action::kPause) backoff.pause(now);
    if (action == Action::kWatch) reactor_->sleep(nap);
    if (action == Action::kIdle) self.parker.park();
  }
  this_worker = nullptr;
}

Engine::Action Engine::choose(Worker& self, detail::Backoff& backoff, Clock::time_point now, Task& next) {
  if (stopped_) return Action::kExit;
  if (self.idle) return Action::kIdle;
  if (poller_ == &self) {
    poller_ = nullptr;
    if (backoff.spent(now)) backoff.give_up();
  } else if (self.polling) {
    backoff.renew({});  // A waiter took over; spinning beside it would only take a core away.
  }
  self.polling = false;

  if (queue(Queue::kCopies).runnable() && watch_is_covered())
    return start_task(self, Queue::kCopies, now, next);
  // One thread gets through short tasks faster than several that fight over them, or over an interpreter.
  if (lessee_ != nullptr || (poller_ != nullptr && poller_is_worker_)) return rest(self, now);

  const bool may_poll =
      poller_ == nullptr && (!steps_.empty() || (!stopping_ && !waiter_expected_ && !backoff.spent(now)));
  if (may_poll && runnable_queue() == nullptr && reactor_->poll_hot(now)) backoff.renew(now);

  const TaskQueue* runnable = runnable_queue();
  const bool step = may_poll && !steps_.empty() && (runnable == nullptr || self.step_is_due);
  // Timers and deaths must be noticed even if no more threads can be had.
  if ((runnable == nullptr && !may_poll) || !watch_is_covered()) return rest(self, now);
  if (runnable != nullptr && !step)
    return start_task(self, static_cast<Queue>(runnable - queues_.data()), now, next);

  poller_ = &self;
  poller_is_worker_ = true;
  poller_seen_ = now;
  self.polling = true;
  if (!step) return Action::kPause;
  self.step_is_due = false;
  next = take_step();
  return Action::kStep;
}

Engine::Action Engine::start_task(Worker& self, Queue which, Clock::time_point now, Task& next) {
  TaskQueue& from = queue(which);
  next = from.take();
  ++from.running;
  ++from.counted;
  from.last_start = now;
  from.relieved = false;
  ++busy_;
  self.queue = which;
  self.task_began = now;
  self.in_task = true;
  self.step_is_due = true;
  if (tasks_are_short_ && which != Queue::kCopies) {
    lessee_ = &self;
    leased_lately_ = true;
  }
  return Action::kTask;
}

void Engine::finish_task(Worker& self, Clock::time_point now) {
  TaskQueue& from = queue(self.queue);
  --from.running;
  if (std::exchange(self.loans, 0) == 0) --from.counted;
  ++self.task_serial;
  self.in_task = false;
  if (lessee_ == &self) lessee_ = nullptr;
  if (self.queue != Queue::kCopies) tasks_are_short_ = now - self.task_began < kShortTask;
  if (from.on_idle.empty() || !idle(self.queue)) return;
  for (const Task& action : std::exchange(from.on_idle, {})) action();
}

bool Engine::finish_watch(Clock::time_point now) {
  watch_ = Watch::kVacant;
  if (lessee_ != nullptr && now - lessee_->task_began > kLongestLease) {
    lessee_ = nullptr;
    tasks_are_short_ = false;
  }
  if (now - wait_ended_ > kLongestLease) waiter_expected_ = false;
  if (poller_ != nullptr && now - poller_seen_ > kLongestAbsence) poller_ = nullptr;
  relieve_callbacks(now);

  const bool traffic = reactor_->poll_all(now);
  if (traffic && now - vain_spin_began_ < spin_) patient_ = true;
  // After the traffic: an answer that is here already beats its time-out.
  while (!timers_.empty() && timers_.begin()->first.when <= now) timers_.extract(timers_.begin()).mapped()();
  return traffic;
}

void Engine::relieve_callbacks(Clock::time_point now) {
  TaskQueue& callbacks = queue(Queue::kCallbacks);
  callbacks.relieved =
      callbacks.counted < TaskQueue::kMostLoans && now - callbacks.last_start > kLongestStall;
}

Engine::Action Engine::rest(Worker& self, Clock::time_point now) {
  // Deferred work may block, so nobody must count on this thread until it has none.
  reactor_->flush();
  if (!deferred_.empty() || !disposed_.empty()) return Action::kPause;
  if (watch_ != Watch::kVacant) {
    self.idle = true;
    idle_.push_back(&self);
    return Action::kIdle;
  }
  // Only the thread that would watch may stop the engine: then none is asleep in the reactor.
  if (stopping_ && busy_ == 0 && steps_.empty() && runnable_queue() == nullptr) {
    stopped_ = true;
    reactor_->close();
    for (Worker* other : idle_) other->parker.unpark();
    return Action::kExit;
  }
  watch_ = Watch::kAsleep;
  ticking_ = std::exchange(leased_lately_, false) || lessee_ != nullptr || waiter_expected_;
  watch_until_ = now + (ticking_ ? kTick : kLongestSleep);
  if (!timers_.empty()) watch_until_ = std::min(watch_until_, timers_.begin()->first.when);
  return Action::kWatch;
}

Engine::Loan Engine::lend() {
  Worker* self = current_worker();
  if (self == nullptr || !self->in_task) return {};
  if (lessee_ == self) lessee_ = nullptr;
  if (self->loans++ == 0) --queue(self->queue).counted;
  return {self, self->task_serial};
}

void Engine::end_loan(Loan& loan) {
  Worker* worker = std::exchange(loan.worker, nullptr);
  if (worker != nullptr && worker->task_serial == loan.task && --worker->loans == 0)
    ++queue(worker->queue).counted;
}

}  // namespace tensorway
