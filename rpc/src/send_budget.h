#pragma once

#include <tuple>

#include "protocol.h"
#include "tensorway/detail/waiter_queue.h"

namespace tensorway::rpc::detail {

/// Bounds the `Message::private_bytes` of one pipe's unsent requests. There is a separate bound for each of
/// the receiver's windows, so that a message waits only for those that it would wait for there too.
///
/// It also bounds the queued calls to each actor, by the limits of a pipe's queue. Those calls return the
/// pipe's credit when they arrive, so that a slow actor holds up no other call. Owned by the progress lock.
class RequestBudget : public std::enable_shared_from_this<RequestBudget> {
 public:
  RequestBudget(Engine& engine, const Config& config)
      : engine_(engine), limit_(config.max_queued_bytes), call_limit_(config.max_queued_messages) {}

  /// As `PipeEnd::room`, but any thread may wait: room does not depend on this worker's handlers.
  Future<void> room(const OutgoingMessage& message, Timeout timeout, const std::string& peer);
  void charge(const OutgoingMessage& message, const Future<void>& released);

  /// As `room`, for one more call to `actor`.
  Future<void> room_for_method(const ReferenceId& actor, Timeout timeout, const std::string& peer);
  /// Call these with the bytes that the request may take up in the callee's queue.
  void begin_method(const ReferenceId& actor, std::size_t bytes, MessageId call);
  void end_method(const ReferenceId& actor, std::size_t bytes);
  [[nodiscard]] std::size_t queued_calls(const ReferenceId& actor) const;
  /// The newest call to `actor`, if any is in its queue. Else zero.
  [[nodiscard]] MessageId last_method(const ReferenceId& actor) const;

 private:
  struct Account {
    explicit Account(Engine& engine) : waiters(engine) {}

    std::size_t bytes = 0;
    /// Only for an actor.
    std::size_t calls = 0;
    MessageId last_call = 0;
    tensorway::detail::WaiterQueue<void> waiters;
  };

  /// The lane, whether it is nested, and whether it is large.
  using Key = std::tuple<LaneId, bool, bool>;
  static Key key_of(const OutgoingMessage& message) {
    return {message.lane(), (message.header.flags & kNested) != 0, message.private_bytes > kSmallMessage};
  }

  Engine& engine_;
  const std::size_t limit_;
  const std::size_t call_limit_;
  /// Only accounts that are not empty.
  Map<Key, Account> accounts_;
  Map<ReferenceId, Account> actors_;
};

/// Bounds the `Message::private_bytes` of all of an agent's unsent responses. A response never waits.
/// Instead, each one over the bound lowers the number of handlers that may run, until it is sent. Owned by
/// the progress lock.
class ResponseBudget {
 public:
  ResponseBudget(Engine& engine, std::size_t limit, std::size_t handler_threads)
      : engine_(engine), limit_(limit), handler_threads_(handler_threads) {}

  /// `agent` keeps this alive.
  void charge(std::size_t bytes, const Future<void>& released, std::shared_ptr<void> agent);
  /// Lets so many more handlers run: see `SlowHandlers`.
  void set_extra_handlers(std::size_t count);

 private:
  void update_handlers();

  Engine& engine_;
  const std::size_t limit_;
  const std::size_t handler_threads_;
  /// The bytes of the responses within the bound, and the number of responses over it.
  std::size_t bytes_ = 0;
  std::size_t over_ = 0;
  std::size_t extra_handlers_ = 0;
};

}  // namespace tensorway::rpc::detail
