#pragma once

#include <array>

#include "pipe/channel_set.h"
#include "pipe/message_format.h"

namespace tensorway::detail {

/// The receiving half of a pipe; `PipeEnd` describes its methods. Nothing outside a control frame moves until
/// the receiver has chosen its memory, so only frames are ever queued here. Owned by the progress lock.
class Receiver {
 public:
  Receiver(PipeState& pipe, ChannelSet& channels) : pipe_(pipe), channels_(channels) {}

  /// These two throw `InvalidMessage`. The second takes a `kStart` or a `kCancel`.
  std::shared_ptr<Incoming> on_message(Bytes body);
  void on_start_or_cancel(const FrameHeader& header, Bytes body);
  void abort(const Error& reason);

  static void when_started(Incoming& incoming, Task then);
  Future<void> receive(const std::shared_ptr<Incoming>& incoming, std::span<const Buffer> targets,
                       const std::shared_ptr<StreamEvents>& stream_events, Completion on_result);
  void discard(const std::shared_ptr<Incoming>& incoming);
  void stop(const std::shared_ptr<Incoming>& incoming, const Error& reason);
  void return_credit(const Incoming& incoming);
  [[nodiscard]] std::size_t queue_depth() const { return queued_[0].messages + queued_[1].messages; }

 private:
  struct Message;
  using MessagePtr = std::shared_ptr<Message>;

  /// A transfer that the sender has announced, but neither started nor cancelled.
  struct Unstarted {
    /// Null once it was discarded: its credit goes back, so a sender must not be able to keep it in memory.
    MessagePtr message;
    Device source;
    Device target;
  };

  /// Counts a message as queued. Throws `InvalidMessage` if the sender had no credit for it.
  void use_credit(Traffic traffic, const CreditUse& use);
  /// Hands over the transfers that both ends are ready for, or discards them if the message has failed.
  void advance(const MessagePtr& message);
  /// Fails the message, unless it has a result already. Transfers that are being received go on.
  void fail(const MessagePtr& message, const Error& reason);
  void finish(Message& message);
  void count_started(Message& message);

  PipeState& pipe_;
  ChannelSet& channels_;
  /// By kind of traffic: what lies in queues, and what has left them but was not reported yet.
  std::array<CreditUse, 2> queued_;
  std::array<CreditUse, 2> owed_;
  TransferId next_transfer_ = 0;
  Map<TransferId, Unstarted> unstarted_;
  /// Messages that are being received and have no result yet.
  List<MessagePtr> pending_;
};

}  // namespace tensorway::detail
