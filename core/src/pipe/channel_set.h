#pragma once

#include "pipe/channel_slot.h"

namespace tensorway::detail {

/// The channels of one pipe. Routes each outgoing transfer to the best one that works, and opens channels at
/// first need. Owned by the progress lock.
class ChannelSet {
 public:
  explicit ChannelSet(PipeState& pipe) : pipe_(pipe) {}

  /// Makes a slot for each channel that the two ends have agreed on.
  void start();
  void abort(const Error& reason);
  /// After `abort`: drops the channels, and with them their side connections.
  void release();

  /// Sends a transfer of a message that has been announced. `done` comes from the completion queue.
  void send(TransferId id, Ranges source, Completion done);
  /// Sends CPU memory for the channel in `outer_slot`: see `ChannelHost::send_inner`.
  TransferId send_inner(std::uint16_t outer_slot, Bytes note, Ranges source, Completion done);
  /// Does nothing for a transfer that is complete.
  void revoke(TransferId id);
  /// Tells the peer that a transfer which was announced will never start.
  void cancel(TransferId id, const Error& reason);
  /// Starts the transfers that have a channel by now.
  void route();

  /// These four throw `InvalidMessage` for what the peer had no right to name.
  [[nodiscard]] ChannelSlot& at(std::uint64_t slot) const;
  [[nodiscard]] ChannelSlot& receiving_slot(std::uint64_t slot, Device source, Device target) const;
  InnerTransfer read_inner(WireReader& frame);
  void on_frame(const FrameHeader& header, Bytes body);

  void describe(PipeInfo& info) const;
  void describe(PeerMetrics& metrics) const;

 private:
  /// Above the id of any message's transfer.
  static constexpr TransferId kFirstInnerId = TransferId{1} << 62U;

  struct Send {
    Ranges source;
    Completion done;
    /// For an inner transfer: the channel that asked for it, and that channel's note to its other end.
    std::uint16_t outer_slot = 0;
    Vector<std::byte> note{};
  };

  /// Starts or fails the transfer. Returns false if it has to wait for a channel to open or probe.
  bool try_start(TransferId id, Send& send);
  void fail(TransferId id, Send& send, const Error& reason);
  /// Gives null while it is not known yet which channel works. Throws if none does.
  ChannelSlot* choose(Device source, Device target, std::size_t bytes);
  /// The channel that `slot` defers to for a transfer of this size, if any.
  [[nodiscard]] ChannelSlot* deferred_to(const ChannelSlot& slot, DeviceType source, DeviceType target,
                                         std::size_t bytes) const;
  void report_no_route(Device source, Device target);
  void log_fallbacks(const ChannelSlot& chosen, Device source, Device target);
  /// Replaces a slot that has ended by a new attempt at its channel, if a slot number is left.
  void retry(const ChannelSlot& ended);
  void describe_routes(DeviceType source, DeviceType target, std::vector<Route>& routes) const;

  PipeState& pipe_;
  /// By number. Each further attempt at a channel has a slot of its own, so that no frame of an earlier one
  /// can reach it; its number is higher by the number of channels.
  std::map<std::uint64_t, std::shared_ptr<ChannelSlot>> slots_;
  /// The latest attempt at each channel.
  std::vector<ChannelSlot*> latest_;
  /// Those that reach the peer, in the order of this end's configuration.
  std::vector<ChannelSlot*> preferred_;
  /// Transfers that wait for a channel. The inner ones sort last, and must start in the order of their ids.
  Map<TransferId, Send> unrouted_;
  TransferId next_inner_id_ = kFirstInnerId;
  TransferId next_incoming_inner_id_ = kFirstInnerId;
};

}  // namespace tensorway::detail
