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
  State& shared = agent_.barrier();
  if (reply_.valid()) {
    // Withdraw the report. The coordinator replies to it in any case, perhaps with a result that it had
    // reached already.
    agent_.call_control(coordinator(), {.type = kBarrier, .flags = kWithdrawn});
    shared.unread_reply = std::move(reply_);
    shared.unread_is_join = joining_;
  }
  if (leaving_) {
    agent_.membership().announce_leaving(false);
    agent_.open_group().publisher().resume();
  }
  shared.in_use.succeed();
}

Failure Barrier::pass() {
  bool again = enter();
  if (again && agent_.worker_table().open()) {
    leave();
    return failure_;
  }
  while (again && wait_until_idle()) {
    if (!reply_.valid()) report();
    if (!take_reply(again)) break;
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
  // A future that fails has lost its peer, so there is nothing left to wait for there.
  return std::ranges::all_of(futures, [this](const Future<Message>& future) { return await(future); });
}

Peer& Barrier::coordinator() const { return agent_.worker_table().peers()[coordinator_]; }

void Barrier::leave() {
  // This worker's own calls come first, since their handlers may call back.
  cutoff_ = kOthersEpoch;
  if (!wait_until_idle()) return;
  cutoff_ = kAllEpochs;
  leaving_ = true;
  do {
    std::vector<Future<Message>> acks;
    {
      const Engine::Lock lock(agent_.engine());
      acks = agent_.membership().announce_leaving(true);
    }
    flags_ = 0;
    const auto await_one = [this](const Future<Message>& answer) { return await(answer); };
    if (!await_all(acks) || !agent_.open_group().sync_with_leader(await_one) || !wait_until_idle()) return;
  } while ((flags_ & kHadWork) != 0);
  Future<void> published;
  {
    const Engine::Lock lock(agent_.engine());
    published = agent_.open_group().publisher().pause();
  }
  leaving_ = !await(published);
}

bool Barrier::enter() {
  for (;;) {
    Future<void> turn;
    {
      const Engine::Lock lock(agent_.engine());
      State& shared = agent_.barrier();
      Promise<void>& in_use = shared.in_use;
      if (!in_use.pending()) {
        in_use = Promise<void>(agent_.engine());
        shared.thread = std::this_thread::get_id();
        shared.joining = joining_;
        entered_ = true;
        Future<Message> unread_reply = std::move(shared.unread_reply);
        if (shared.unread_is_join == joining_) reply_ = std::move(unread_reply);
        if (!joining_) cutoff_ = ++agent_.work().current_epoch;
        return true;
      }
      turn = in_use.future();
    }
    if (!await(turn)) return false;
  }
}

bool Barrier::wait_until_idle() {
  using enum Engine::Queue;
  auto& engine = agent_.engine();
  std::vector<Future<Message>> flushes;
  for (;;) {
    Future<void> awaited;
    {
      const Engine::Lock lock(engine);
      WorkCounter& work = agent_.work();
      if (agent_.closed()) {
        failure_ = agent_.closed_error();
        return false;
      }
      if (!work.idle(cutoff_)) {
        awaited = work.when_idle(engine, cutoff_);
      } else if (joining_ && !(engine.idle(kContinuations) && engine.idle(kCallbacks))) {
        // A callback may make the next call of a chain.
        Promise<void> idle(engine);
        awaited = idle.future();
        engine.when_idle(engine.idle(kContinuations) ? kCallbacks : kContinuations,
                         [idle = std::move(idle)]() mutable { idle.succeed(); });
      } else {
        if (work.take_had_work(cutoff_)) flags_ |= kHadWork;
        flushes = agent_.flush_links();
        break;
      }
    }
    if (!await(awaited)) return false;
  }
  return await_all(flushes);
}

void Barrier::report() {
  const Engine::Lock lock(agent_.engine());
  // Skip coordinators that were just given up for silence: dialling one would take another `peer_timeout`.
  for (; &coordinator() != &agent_.worker_table().self() && Clock::now() < coordinator().assumed_dead_until;
       ++coordinator_)
    redialled_ = false;
  reply_ = agent_.call_control(coordinator(),
                               {.type = kBarrier, .flags = std::exchange(flags_, 0), .epoch = cutoff_});
}

bool Barrier::take_reply(bool& again) {
  if (!await(reply_)) return false;
  const Future<Message> answer = std::move(reply_);
  if (answer.failure()) return recover_from(*answer.failure());
  redialled_ = false;

  failure_ = attempt(ErrorKind::kInvalidMessage, [&] {
    WireReader reader(std::as_bytes(std::span(answer.get().payload)));
    const auto result = reader.get<BarrierResult>();
    const auto cutoff = reader.get<Epoch>();
    if (result == BarrierResult::kPeerLost) throw PeerLost(reader.get_text());
    if (result == BarrierResult::kMismatch) throw InvalidArgument(reader.get_text());
    again = result != BarrierResult::kDone;
    if (cutoff <= cutoff_) return;
    // Another worker has begun more barriers than this one, and abandoned them.
    flags_ |= kHadWork;
    const Engine::Lock lock(agent_.engine());
    agent_.work().current_epoch = cutoff_ = cutoff;
  });
  return !failure_;
}

bool Barrier::recover_from(const Error& error) {
  // The pipe may have broken between two living workers, so report again on a new one. If that fails too, the
  // coordinator is lost for all workers, and the one with the next id takes over.
  const bool lost = std::exchange(redialled_, !redialled_);
  if (error.kind() != ErrorKind::kPeerLost || (lost && &coordinator() == &agent_.worker_table().self())) {
    failure_ = error;
    return false;
  }
  if (lost) ++coordinator_;
  flags_ |= kHadWork;
  return true;
}

}  // namespace tensorway::rpc::detail
