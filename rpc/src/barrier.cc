#include "barrier.h"

#include <fmt/format.h>

#include <algorithm>

#include "agent_core.h"

namespace tensorway::rpc::detail {

Barrier::Barrier(AgentCore& agent, bool joining, Timeout timeout, InterruptCheck check)
    : agent_(agent), joining_(joining), timeout_(timeout), check_(check) {}

Barrier::~Barrier() {
  if (!entered_) return;
  const Engine::Lock lock(agent_.engine());
  agent_.barrier().occupied.succeed();
}

Failure Barrier::pass() {
  bool again = enter();
  while (again && become_quiet() && report(again)) {
  }
  return failure_;
}

template <typename T>
bool Barrier::await(const Future<T>& future) {
  if (future.wait_for(timeout_ ? *timeout_ - (Clock::now() - began_) : Clock::duration::max(), check_))
    return true;
  failure_ = TimedOut(fmt::format(
      "RPC ran for more than its time-out of {:g} s: not every worker has reached {} and finished its calls",
      std::chrono::duration<double>(*timeout_).count(), joining_ ? "its shutdown" : "the barrier"));
  return false;
}

bool Barrier::enter() {
  for (;;) {
    Future<void> turn;
    {
      const Engine::Lock lock(agent_.engine());
      Shared& shared = agent_.barrier();
      if (!shared.occupied.pending()) {
        shared.occupied = Promise<void>(agent_.engine());
        entered_ = true;
        if (joining_) return true;
        if (!std::exchange(shared.syncing, true)) agent_.switch_phase();
        phases_[agent_.phase()] = false;
        return true;
      }
      turn = shared.occupied.future();
    }
    if (!await(turn)) return false;
  }
}

bool Barrier::become_quiet() {
  Engine& engine = agent_.engine();
  std::vector<Future<Message>> flushes;
  for (;;) {
    Future<void> quiet;
    {
      const Engine::Lock lock(engine);
      Activity& activity = agent_.activity();
      if (agent_.closed()) {
        failure_ = agent_.closed_error();
        return false;
      }
      if (!activity.quiet(phases_)) {
        quiet = activity.when_quiet(engine, phases_);
      } else if (joining_ && !engine.idle(Engine::Queue::kCallbacks)) {
        // A callback may make the next call of a chain.
        Promise<void> idle(engine);
        quiet = idle.future();
        engine.when_idle(Engine::Queue::kCallbacks, [idle = std::move(idle)]() mutable { idle.succeed(); });
      } else {
        restless_ = std::exchange(last_begun_, activity.begun(phases_)) != activity.begun(phases_);
        flushes = agent_.flush_links();
        break;
      }
    }
    if (!await(quiet)) return false;
  }
  // A flush that fails has lost its peer, and with that its meaning.
  return std::ranges::all_of(flushes, [this](const Future<Message>& flush) { return await(flush); });
}

bool Barrier::report(bool& again) {
  const WorkerInfo& coordinator = agent_.roster().workers()[coordinator_];
  Future<Message> answer;
  {
    const Engine::Lock lock(agent_.engine());
    answer = agent_.call_own(coordinator, kBarrier, (joining_ ? kJoining : 0) | (restless_ ? kRestless : 0));
  }
  if (!await(answer)) return false;
  if (const Failure& failure = answer.failure()) {
    if (failure->kind() != ErrorKind::kPeerLost || &coordinator == &agent_.roster().self()) {
      failure_ = failure;
      return false;
    }
    // The others see the same, and the next worker takes over. It starts without any reports.
    ++coordinator_;
    last_begun_.reset();
    return true;
  }

  const std::string& text = answer.get().payload;
  const auto verdict = static_cast<Verdict>(text.empty() ? '\0' : text.front());
  again = verdict == Verdict::kAgain;
  if (again) return true;
  if (verdict != Verdict::kDone) {
    failure_ = Error(verdict == Verdict::kPeerLost ? ErrorKind::kPeerLost : ErrorKind::kInvalidArgument,
                     text.empty() ? text : text.substr(1));
  }
  const Engine::Lock lock(agent_.engine());
  agent_.barrier().syncing = false;
  return !failure_;
}

}  // namespace tensorway::rpc::detail
