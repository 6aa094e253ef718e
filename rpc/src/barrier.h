#pragma once

#include "work_counter.h"

namespace tensorway::rpc::detail {

class AgentCore;
struct Peer;

/// One thread's passage through `sync` or `join`. Owned by that thread; it takes the lock as needed.
///
/// In each round a worker waits until it is quiet, makes sure that its messages have arrived, and reports
/// whether anything has begun since its last report. When nothing has, anywhere, there was a moment between
/// the two rounds at which all were quiet with no message under way.
class Barrier {
 public:
  Barrier(AgentCore& agent, bool joining, Timeout timeout, InterruptCheck check);
  Barrier(const Barrier&) = delete;
  Barrier& operator=(const Barrier&) = delete;
  ~Barrier();

  /// Gives the reason if it fails. Throws only what the interrupt check throws.
  Failure pass();

  /// What outlasts one passage. Owned by the progress lock.
  struct State {
    /// Pending while a thread is in a barrier; the others wait for it.
    Promise<void> in_use;
    /// The answer that the last passage did not wait for. It may be the one that let all the others through.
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

  /// What `join` is in an open group.
  void leave();
  /// Sends `kLeave` to all. Under the lock.
  std::vector<Future<Message>> send_leave(std::uint8_t flags);
  [[nodiscard]] Peer& coordinator() const;

  AgentCore& agent_;
  const bool joining_;
  const Clock::time_point began_ = Clock::now();
  const Timeout timeout_;
  const InterruptCheck check_;
  bool entered_ = false;
  /// The members may take this worker for gone, although it is not done.
  bool leaving_ = false;
  Epoch cutoff_ = kAllEpochs;
  std::uint8_t flags_ = kFirstReport | kHadWork;
  /// The answer that is due, or was missed by an earlier passage.
  Future<Message> reply_;
  bool redialled_ = false;
  /// Its place in the roster.
  std::size_t coordinator_ = 0;
  Failure failure_;
};

}  // namespace tensorway::rpc::detail
