// The loop of a context's own threads. Idle ones all sleep in the reactor, and the kernel wakes one for each
// event. So a thread that leaves for a task need not wake a successor.

#include <pthread.h>

#include "engine/reactor.h"
#include "engine/task_pool.h"

namespace tensorway::detail {
namespace {

thread_local WorkerThread* this_worker = nullptr;

}  // namespace

WorkerThread* EngineCore::current_worker() const {
  return this_worker != nullptr && this_worker->engine == this ? this_worker : nullptr;
}

void EngineCore::work(WorkerThread& self) {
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
      if (action == kSleep) handle_wakeup(self, woken_by_sockets, now);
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
    if (work && !inherited()) run(work);
    // A task or deleter that forked comes back here in the child, which has no engine to go on with.
    if (inherited()) _exit(0);
    if (action == kSpin || action == kYield) pause(self.state, action);
    if (action == kSleep) woken_by_sockets = reactor_->sleep_as_worker();
  }
  this_worker = nullptr;
}

void EngineCore::handle_wakeup(WorkerThread& self, bool woken_by_sockets, Clock::time_point now) {
  --pool_->sleepers;
  pool_->wakeup_pending = false;
  if (stopped_) return;
  pool_->allow_callback_if_stalled(now);
  if (woken_by_sockets) reactor_->note_sockets_fired();
  if (reactor_->poll_all(now)) policy_->found_traffic(self.state, now);
  // Before the timers: an answer that is here already beats its time-out.
  flush();
  reactor_->run_timers(now);
}

Action EngineCore::choose_work(WorkerThread& self, Clock::time_point now) {
  if (policy_->may_poll(self.state, pool_->runnable(), now) && self.state.action != Action::kSleep &&
      reactor_->poll_hot(now)) {
    policy_->found_traffic(self.state, now);
  }
  flush();
  const Action action = policy_->choose(self.state, pool_->runnable(), now);
  // Timers and deaths must be noticed. So if no thread can replace the last sleeper, it leaves only for one
  // step at a time, or for the last tasks of an engine that is stopping.
  const bool one_step = action == Action::kStep && self.state.action == Action::kSleep;
  if (action != Action::kSleep && (ensure_sleeper() || one_step || policy_->stopping())) return action;
  if (!deferred_.empty() || !disposed_.empty()) {
    // Deferred work may block, so this thread must not count as a sleeper until that is done.
    if (!pool_->out_of_threads) ensure_sleeper();
    return Action::kContinue;
  }
  stopped_ = policy_->stopping() && pool_->drained() && !policy_->wakeups({}).waiter_listens;
  return Action::kSleep;
}

}  // namespace tensorway::detail
