#pragma once

#include "tensorway/detail/promise.h"

namespace tensorway::detail {

/// A first-in, first-out queue of pending futures, each with a time-out of its own. Owned by the
/// progress lock, and to be emptied before it is dropped.
template <typename T>
class WaiterQueue {
 public:
  explicit WaiterQueue(Engine& engine) : engine_(engine) {}

  [[nodiscard]] bool empty() const { return waiters_.empty(); }

  /// `describe()` gives the text of the `TimedOut`, under the lock.
  template <typename Describe>
  Future<T> join(Timeout timeout, Describe describe) {
    const auto place = waiters_.insert(waiters_.end(), {Promise<T>(engine_), {}});
    if (timeout) {
      place->deadline = engine_.start_timer(*timeout, [this, place, describe] {
        place->promise.fail(TimedOut(describe()));
        waiters_.erase(place);
      });
    }
    return place->promise.future();
  }

  Promise<T> take_first() {
    engine_.cancel_timer(waiters_.front().deadline);
    Promise<T> promise = std::move(waiters_.front().promise);
    waiters_.pop_front();
    return promise;
  }

  void fail_all(const Error& reason) {
    while (!empty()) take_first().fail(reason);
  }

 private:
  struct Waiter {
    Promise<T> promise;
    Engine::TimerId deadline;
  };

  Engine& engine_;
  List<Waiter> waiters_;
};

}  // namespace tensorway::detail
