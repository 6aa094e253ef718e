#pragma once

#include <algorithm>
#include <array>

#include "protocol.h"

namespace tensorway::rpc::detail {

/// Bounds the bulk bytes that are received ahead of their handlers, over all pipes: for one actor, or for the
/// agent's other requests. Each kind of request has a bound of its own, so that none waits for another kind.
/// Owned by the progress lock.
class ReceiveBudget {
 public:
  enum class Kind : std::uint8_t {
    kSmall,
    kLarge,
    /// A handler may be blocked on the request.
    kNested,
    /// The request is behind another of its lane, so it may hold its memory for any length of time.
    kQueuedInLane,
  };

  /// A window that has requests to receive.
  class Waiter {
   public:
    /// The budget has room again. The waiter may call `take` once.
    virtual void on_room() = 0;

   protected:
    ~Waiter() = default;
  };

  explicit ReceiveBudget(std::size_t window) : window_(window) {}

  /// Whether the message may be fetched now. If not, `waiter` is told later, and must last until then.
  bool take(Kind kind, std::size_t bytes, Waiter& waiter) {
    Pool& pool = pools_[static_cast<std::size_t>(kind)];
    if ((pool.waiters.empty() || pool.granted_to == &waiter) && has_room(pool)) {
      pool.granted_to = nullptr;
      pool.bytes += charge(bytes);
      return true;
    }
    if (std::ranges::find(pool.waiters, &waiter) == pool.waiters.end()) pool.waiters.push_back(&waiter);
    return false;
  }

  void release(Kind kind, std::size_t bytes) {
    Pool& pool = pools_[static_cast<std::size_t>(kind)];
    pool.bytes -= charge(bytes);
    while (!pool.waiters.empty() && has_room(pool)) {
      Waiter* const next = pool.waiters.front();
      pool.granted_to = next;
      pool.waiters.pop_front();
      next->on_room();
      pool.granted_to = nullptr;
    }
  }

  void leave(const Waiter& waiter) {
    for (Pool& pool : pools_) std::erase(pool.waiters, &waiter);
  }

 private:
  /// Each kind's bound, in receive windows. A message counts as one window at most, so a few peers that stall
  /// in the middle of a transfer hold up nobody else.
  static constexpr std::size_t kWindows = 4;

  struct Pool {
    std::size_t bytes = 0;
    List<Waiter*> waiters;
    const Waiter* granted_to = nullptr;
  };

  [[nodiscard]] std::size_t charge(std::size_t bytes) const { return std::min(bytes, window_); }
  [[nodiscard]] bool has_room(const Pool& pool) const { return pool.bytes / kWindows < window_; }

  const std::size_t window_;
  std::array<Pool, 4> pools_;
};

}  // namespace tensorway::rpc::detail
