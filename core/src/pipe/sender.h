#pragma once

#include <array>

#include "pipe/channel_set.h"
#include "pipe/message_format.h"
#include "tensorway/detail/engine_core.h"
#include "tensorway/detail/waiting_line.h"

namespace tensorway::detail {

/// The sending half of a pipe. Owned by the progress lock.
class Sender {
 public:
  Sender(ContextCore& context, FrameLink& link, ChannelSet& channels, const std::string& label)
      : context_(context),
        engine_(context.engine()),
        link_(link),
        channels_(channels),
        label_(label),
        own_(Limits::of(context.config())) {}

  /// Announces the messages that have waited for the peer's limits, or fails them. `route` comes next.
  void open(const Limits& peer);

  Future<void> room(Timeout timeout);
  Future<void> room_later();
  Operation<void> send(const Envelope& envelope, Timeout timeout, Callback<void(const Error&)> on_failure);
  void expire(const Future<void>& sent);

  [[nodiscard]] std::size_t queue_depth() const { return pending_.size(); }

  void on_credit(Bytes body);
  void on_flushed();

  /// Starts the transfers that have a channel by now.
  void route() { route(std::exchange(unrouted_, {})); }
  /// Before the channels are aborted.
  void abort(const Error& reason);

 private:
  struct Outgoing;

  struct Unrouted {
    std::shared_ptr<Outgoing> message;
    std::size_t group;
  };

  /// A message that was sent before the pipe opened.
  struct Early {
    std::shared_ptr<Outgoing> message;
    MessageHeader header;
    Charge charge;
    Vector<std::byte> frame;
  };

  /// Whether the uncredited messages have reached this share of the cap.
  [[nodiscard]] bool filled(Traffic traffic, std::uint64_t divisor) const;
  [[nodiscard]] bool full() const { return filled(Traffic::kOrdinary, 1); }
  [[nodiscard]] Failure refusal(const Envelope& envelope) const;
  void wake_room_waiters();
  /// Sends the frame or, before the pipe has opened, keeps it with `message`.
  void announce(const Envelope& envelope, std::span<const BufferEntry> entries, std::size_t inline_bytes,
                const std::shared_ptr<Outgoing>& message);
  /// Right after its frame: numbers the transfers as the receiver will.
  void on_announced(const std::shared_ptr<Outgoing>& message);
  void cancel(TransferId id, std::string_view reason);
  Operation<void> track(const std::shared_ptr<Outgoing>& message, Timeout timeout);
  void time_out(Outgoing& message);
  void hold(const std::shared_ptr<Outgoing>& message, const std::shared_ptr<Marks>& marks);
  /// Routes the transfers that were held for their streams.
  void let_go(Outgoing& message);
  void route(List<Unrouted> transfers);
  /// Returns false if it has to wait for a channel.
  bool start(const Unrouted& transfer);

  ContextCore& context_;
  EngineCore& engine_;
  FrameLink& link_;
  ChannelSet& channels_;
  const std::string& label_;
  const Limits own_;
  Limits peer_;
  bool open_ = false;
  Failure closed_;
  Vector<Early> early_;

  /// By kind of traffic.
  std::array<Charge, 2> uncredited_;
  WaitingLine<void> room_waiters_{engine_};

  TransferId next_transfer_ = 0;
  /// Messages without a result yet.
  List<std::shared_ptr<Outgoing>> pending_;
  /// Messages whose frame the connection has not taken whole, in order.
  Deque<std::shared_ptr<Outgoing>> unflushed_;
  List<Unrouted> unrouted_;
  List<std::shared_ptr<Outgoing>> held_;
};

}  // namespace tensorway::detail
