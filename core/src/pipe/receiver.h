#pragma once

#include <array>

#include "pipe/channel_set.h"
#include "pipe/message_format.h"

namespace tensorway::detail {

/// The receiving half of a pipe. Nothing outside a control frame moves until the receiver has chosen its
/// memory, so only frames are ever queued here. Owned by the progress lock.
class Receiver {
 public:
  Receiver(ContextCore& context, FrameLink& link, ChannelSet& channels)
      : context_(context),
        engine_(context.engine()),
        link_(link),
        channels_(channels),
        limits_(Limits::of(context.config())) {}

  /// These three throw `InvalidMessage`.
  std::shared_ptr<Incoming> on_message(Bytes body);
  void on_start(std::uint16_t slot, Bytes body);
  void on_cancel(Bytes body);

  static void when_started(Incoming& incoming, Task then);
  Future<void> receive(const std::shared_ptr<Incoming>& incoming, std::span<const Buffer> targets,
                       const std::shared_ptr<Marks>& marks, Completion on_result);
  void discard(const std::shared_ptr<Incoming>& incoming);
  void stop(const std::shared_ptr<Incoming>& incoming, const Error& reason);
  void return_credit(const Incoming& incoming);
  [[nodiscard]] std::size_t queue_depth() const { return queued_[0].messages + queued_[1].messages; }

  /// Before the channels are aborted.
  void abort(const Error& reason);

 private:
  struct Arrival;
  struct Part;

  /// Counts a message as queued. Throws `InvalidMessage` if the sender had no credit for it.
  void charge(Traffic traffic, const Charge& charge);
  /// Takes the transfer off the list of those that the sender has yet to start.
  std::pair<std::shared_ptr<Arrival>, Part*> take_unstarted(TransferId id);
  /// Once the sender has started or cancelled a transfer.
  void on_settled(const std::shared_ptr<Arrival>& message, Part& part);
  /// Hands a transfer to its channel once both the sender and the receiver are ready for it.
  void advance(const std::shared_ptr<Arrival>& message, Part& part);
  /// Advances the transfers that were held for their streams.
  void let_go(Arrival& held);

  ContextCore& context_;
  Engine& engine_;
  FrameLink& link_;
  ChannelSet& channels_;
  const Limits limits_;
  Failure closed_;

  /// By kind of traffic: what lies in queues, and what has left them but was not reported yet.
  std::array<Charge, 2> queued_;
  std::array<Charge, 2> owed_;

  TransferId next_transfer_ = 0;
  Map<TransferId, std::shared_ptr<Arrival>> unstarted_;
  /// Messages that are being received and have no result yet.
  List<std::shared_ptr<Arrival>> pending_;
  List<std::shared_ptr<Arrival>> held_;
};

}  // namespace tensorway::detail
