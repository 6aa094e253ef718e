#pragma once

#include <array>

#include "pipe/channel_set.h"
#include "pipe/message_format.h"
#include "tensorway/detail/waiter_queue.h"

namespace tensorway::detail {

/// The sending half of a pipe; `PipeEnd` describes its methods. Owned by the progress lock.
class Sender {
 public:
  Sender(PipeState& pipe, ChannelSet& channels) : pipe_(pipe), channels_(channels) {}

  /// Announces the messages that have waited for the peer's limits, or fails them.
  void open();
  void abort(const Error& reason);

  Future<void> room(Timeout timeout, bool holds_a_thread);
  Operation<void> send(const Envelope& envelope, Timeout timeout, Callback<void(const Error&)> on_failure);
  void expire(const Future<void>& sent);
  [[nodiscard]] std::size_t queue_depth() const { return pending_.size(); }

  void on_credit(Bytes body);
  void on_flushed();

 private:
  struct Outgoing;
  using OutgoingPtr = std::shared_ptr<Outgoing>;

  /// Whether the uncredited messages have reached 1 / `divisor` of the cap.
  [[nodiscard]] bool filled(Traffic traffic, std::uint64_t divisor = 1) const;
  void wake_room_waiters();
  /// Sends the message's frame or, before the pipe has opened, keeps it in `message`.
  void announce(const Envelope& envelope, std::span<const BufferEntry> entries, std::size_t inline_bytes,
                Outgoing* message);
  /// Right after its frame: numbers the transfers as the receiver will, and starts them.
  void on_announced(const OutgoingPtr& message);
  /// Hands over the transfers that wait for no stream any more, or cancels them if the message has failed.
  void start_transfers(const OutgoingPtr& message);
  void time_out(const OutgoingPtr& message);
  void finish(const OutgoingPtr& message, const Failure& failure);

  PipeState& pipe_;
  ChannelSet& channels_;
  /// Until the pipe opens, the limits that every end accepts.
  const Limits& peer_limits_ = pipe_.negotiated.peer_limits;
  bool open_ = false;
  /// By kind of traffic.
  std::array<CreditUse, 2> uncredited_;
  WaiterQueue<void> room_waiters_{pipe_.engine};
  TransferId next_transfer_ = 0;

  /// Messages that were sent before the pipe opened.
  Vector<OutgoingPtr> early_;
  /// Messages without a result yet.
  List<OutgoingPtr> pending_;
  /// Messages whose frame the connection has not taken whole, in order.
  Deque<OutgoingPtr> unflushed_;
};

}  // namespace tensorway::detail
