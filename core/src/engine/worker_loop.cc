// The loop of a context's own threads. Idle ones all sleep in the reactor, and the kernel wakes one for each
// event. So a thread that leaves for a task need not wake a successor.

#include <pthread.h>

#include "engine/reactor.h"
#include "engine/task_pool.h"

namespace tensorway::detail {
namespace {

thread_local Worker* this_worker = nullptr;

}  // namespace

Worker* EngineCore::current_worker() const {
  return this_worker != nullptr && this_worker->engine == this ? this_worker : nullptr;
}

void EngineCore::work(Worker& self) {
  using enum Action;
  pthread_setname_np(pthread_self(), "tensorway");
  this_worker = &self;
  // A new thread starts as one that has just been woken.
  Action action = kSleep;
  for (bool woken_by_sockets = false;;) {
    Task work;
    {
      const Lock lock(*this);
      const Clock::time_point now = Clock::now();
      policy_->resume(self.state, now);
      if (action == kStep) pool_->finish_step();
      if (action == kTask || action == kLongTask) pool_->finish_task(self);
      if (action == kSleep) {
        --pool_->sleepers;
        pool_->wakeup_pending = false;
        pool_->relieve_callbacks(now);
        if (!stopped_ && reactor_->handle_wakeup(woken_by_sockets, now))
          policy_->found_traffic(self.state, now);
      }
      action = stopped_ ? kSleep : choose_work(self, now);
      if (stopped_) {
        // Each worker wakes the next. Nobody is in the reactor when the last one closes it.
        pool_->sleepers > 0 ? reactor_->wake_worker() : reactor_->close();
        break;
      }
      if (action == kStep) work = pool_->start_step();
      if (action == kTask || action == kLongTask) work = pool_->start_task(self, now);
      if (action == kSleep) ++pool_->sleepers;
      policy_->begin(self.state, action, pool_->runnable(), now);
    }
    if (work) run(work);
    // A task that forked comes back here in the child, which has no engine to go on with.
    if (inherited()) _exit(0);
    if (action == kSpin || action == kYield) pause(self.state, action);
    if (action == kSleep) woken_by_sockets = reactor_->sleep_as_worker();
  }
  this_worker = nullptr;
}

Action EngineCore::choose_work(Worker& self, Clock::time_point now) {
  if (policy_->may_poll(self.state, pool_->runnable(), now) && self.state.action != Action::kSleep &&
      reactor_->poll_hot(now)) {
    policy_->found_traffic(self.state, now);
  }
  flush();
  const Action action = policy_->choose(self.state, pool_->runnable(), now);
  // Timers and deaths must be noticed, so the last sleeper stays if no thread can replace it. Once the engine
  // is stopping, the last tasks matter more.
  if (action != Action::kSleep && (ensure_sleeper() || policy_->stopping())) return action;
  if (!deferred_.empty() || !disposed_.empty()) {
    // Deferred work may block, so this thread must not count as a sleeper until that is done.
    if (!pool_->out_of_threads) ensure_sleeper();
    return Action::kContinue;
  }
  stopped_ = policy_->stopping() && pool_->drained() && !policy_->wakeups({}).waiter_listens;
  return Action::kSleep;
}

}  // namespace tensorway::detail
