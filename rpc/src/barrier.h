#pragma once

#include <thread>

#include "work_counter.h"

namespace tensorway::rpc::detail {

class AgentCore;
struct Peer;

/// One thread's run through `sync` or `join`. Owned by that thread; it takes the lock as needed.
///
/// It detects termination in rounds. In each, a worker waits until it is idle, flushes its one-way messages,
/// and reports to the coordinator whether any work has begun since its last report. If no worker had any,
/// there was a moment between the two rounds at which all were idle with no message under way.
class Barrier {
 public:
  Barrier(AgentCore& agent, bool joining, Timeout timeout, InterruptCheck check);
  Barrier(const Barrier&) = delete;
  Barrier& operator=(const Barrier&) = delete;
  ~Barrier();

  /// Gives the reason if it fails. Throws only what the interrupt check throws.
  Failure pass();

  /// The agent's state between barriers. Owned by the progress lock.
  struct State {
    /// Pending while a thread is in a barrier. Other threads wait for it before they enter.
    Promise<void> in_use;
    /// While it is in use: by which thread, and whether for a `join`.
    std::thread::id thread;
    bool joining = false;
    /// The coordinator's reply to the last barrier, if that stopped waiting for it. It may be the reply that
    /// let all other workers through.
    Future<Message> unread_reply;
    bool unread_is_join = false;
  };

 private:
  /// These set `failure_` and return false if the barrier cannot go on.
  bool enter();
  bool wait_until_idle();
  void report();
  bool take_reply(bool& again);
  bool recover_from(const Error& error);
  template <typename T>
  bool await(const Future<T>& future);
  bool await_all(const std::vector<Future<Message>>& futures);

  /// Implements `join` for an open group.
  void leave();

  [[nodiscard]] Peer& coordinator() const;

  AgentCore& agent_;
  const bool joining_;
  const Clock::time_point began_ = Clock::now();
  const Timeout timeout_;
  const InterruptCheck check_;
  bool entered_ = false;
  /// Set while this worker is leaving an open group. If the barrier is abandoned, the peers must be told that
  /// it stays.
  bool leaving_ = false;
  Epoch cutoff_ = kAllEpochs;
  std::uint8_t flags_ = kFirstReport | kHadWork;
  /// The coordinator's reply to the current report.
  Future<Message> reply_;
  /// Whether the last report failed, and is being repeated to the same coordinator.
  bool redialled_ = false;
  /// The coordinator's index in the worker table.
  std::size_t coordinator_ = 0;
  Failure failure_;
};

}  // namespace tensorway::rpc::detail
