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
  Shared& shared = agent_.barrier();
  if (answer_.valid()) {
    // Either the withdrawal or the verdict comes first, and both answer the report.
    agent_.call_own(coordinator(), kBarrier, kWithdrawn, 0);
    shared.missed = std::move(answer_);
    shared.missed_in_join = joining_;
  }
  if (leaving_) tell_members(kWithdrawn);
  shared.occupied.succeed();
}

Failure Barrier::pass() {
  bool again = enter();
  if (again && agent_.roster().open()) {
    leave();
    return failure_;
  }
  while (again && become_quiet()) {
    if (!answer_.valid()) report();
    if (!take_answer(again)) break;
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

bool Barrier::await_all(const std::vector<Future<Message>>& futures) {
  // One that fails has lost its peer, and with that its meaning.
  return std::ranges::all_of(futures, [this](const Future<Message>& future) { return await(future); });
}

Peer& Barrier::coordinator() const { return agent_.roster().peers()[coordinator_]; }

void Barrier::leave() {
  // This worker's own calls come first, since their handlers may call back.
  cut_ = kOthersEpoch;
  if (!become_quiet()) return;
  cut_ = kEveryEpoch;
  leaving_ = true;
  do {
    std::vector<Future<Message>> consents;
    {
      const Engine::Lock lock(agent_.engine());
      consents = tell_members(0);
    }
    flags_ = 0;
    if (!await_all(consents) || !become_quiet()) return;
  } while ((flags_ & kRestless) != 0);
  leaving_ = false;
}

std::vector<Future<Message>> Barrier::tell_members(std::uint8_t flags) {
  std::vector<Future<Message>> answers;
  for (const auto& link : agent_.membership().links()) {
    if (link->admitted() && link->member() != &agent_.roster().self())
      answers.push_back(agent_.call_own(*link, kLeave, flags));
  }
  return answers;
}

bool Barrier::enter() {
  for (;;) {
    Future<void> turn;
    {
      const Engine::Lock lock(agent_.engine());
      Shared& shared = agent_.barrier();
      Promise<void>& occupied = shared.occupied;
      if (!occupied.pending()) {
        occupied = Promise<void>(agent_.engine());
        entered_ = true;
        Future<Message> missed = std::move(shared.missed);
        if (shared.missed_in_join == joining_) answer_ = std::move(missed);
        if (!joining_) cut_ = ++agent_.activity().current;
        return true;
      }
      turn = occupied.future();
    }
    if (!await(turn)) return false;
  }
}

bool Barrier::become_quiet() {
  using enum Engine::Queue;
  auto& engine = agent_.engine();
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
      if (!activity.quiet(cut_)) {
        quiet = activity.when_quiet(engine, cut_);
      } else if (joining_ && !(engine.idle(kRelays) && engine.idle(kCallbacks))) {
        // A callback may make the next call of a chain.
        Promise<void> idle(engine);
        quiet = idle.future();
        engine.when_idle(engine.idle(kRelays) ? kCallbacks : kRelays,
                         [idle = std::move(idle)]() mutable { idle.succeed(); });
      } else {
        if (activity.take_restless(cut_)) flags_ |= kRestless;
        flushes = agent_.flush_links();
        break;
      }
    }
    if (!await(quiet)) return false;
  }
  return await_all(flushes);
}

void Barrier::report() {
  const Engine::Lock lock(agent_.engine());
  // Dialling one that has just been given up would double the wait.
  for (; &coordinator() != &agent_.roster().self() && Clock::now() < coordinator().silent_until;
       ++coordinator_)
    redialled_ = false;
  answer_ = agent_.call_own(coordinator(), kBarrier, std::exchange(flags_, 0), cut_);
}

bool Barrier::take_answer(bool& again) {
  if (!await(answer_)) return false;
  const Future<Message> answer = std::move(answer_);
  if (answer.failure()) return carry_on_after(*answer.failure());
  redialled_ = false;

  failure_ = attempt(ErrorKind::kInvalidMessage, [&] {
    WireReader reader(std::as_bytes(std::span(answer.get().payload)));
    const auto verdict = reader.get<Verdict>();
    const auto cut = reader.get<Epoch>();
    if (verdict == Verdict::kPeerLost) throw PeerLost(reader.get_text());
    if (verdict == Verdict::kMismatch) throw InvalidArgument(reader.get_text());
    again = verdict != Verdict::kDone;
    if (cut <= cut_) return;
    // Another worker has begun more barriers than this one, and abandoned them.
    flags_ |= kRestless;
    const Engine::Lock lock(agent_.engine());
    agent_.activity().current = cut_ = cut;
  });
  return !failure_;
}

bool Barrier::carry_on_after(const Error& error) {
  // The pipe may have broken between two living workers. If a new one fails too, then the others see the
  // same, and the next worker takes over.
  const bool lost = std::exchange(redialled_, !redialled_);
  if (error.kind() != ErrorKind::kPeerLost || (lost && &coordinator() == &agent_.roster().self())) {
    failure_ = error;
    return false;
  }
  if (lost) ++coordinator_;
  flags_ |= kRestless;
  return true;
}

}  // namespace tensorway::rpc::detail
