#pragma once

#include "pipe/channel_set.h"

namespace tensorway::detail {

/// The transfers of CPU memory that a pipe's channels have other channels carry. They start in order, with
/// ids that no message's transfer has. Owned by the progress lock.
class InnerTraffic {
 public:
  InnerTraffic(ChannelSet& channels, FrameLink& link, CompletionQueue& completions)
      : channels_(channels), link_(link), completions_(completions) {}

  TransferId send(std::uint16_t outer_slot, Bytes note, Ranges source, Completion done);
  void revoke(TransferId id);
  /// Starts those that have a channel by now.
  void route();

  /// Reads the head of a `kInner` frame. Throws `InvalidMessage`.
  InnerTransfer on_started(WireReader& frame);
  void recv(InnerTransfer transfer, Ranges target, Completion done);
  void discard(InnerTransfer transfer);

  /// Before the channels are aborted.
  void abort(const Error& reason);

 private:
  static constexpr TransferId kFirstId = TransferId{1} << 62U;

  struct Waiting {
    std::uint16_t outer_slot = 0;
    Vector<std::byte> note;
    Ranges source;
    Completion done;
  };

  void start(TransferId id, std::uint16_t slot, Waiting transfer);
  void fail(Waiting& transfer, const Error& reason);

  ChannelSet& channels_;
  FrameLink& link_;
  CompletionQueue& completions_;
  TransferId next_id_ = kFirstId;
  TransferId next_incoming_id_ = kFirstId;
  Map<TransferId, Waiting> waiting_;
  /// The slot of each send that is under way. Shared, because a completion may outlast the pipe.
  const std::shared_ptr<Map<TransferId, std::uint16_t>> started_ =
      std::make_shared<Map<TransferId, std::uint16_t>>();
};

}  // namespace tensorway::detail
