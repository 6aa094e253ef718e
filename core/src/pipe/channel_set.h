#pragma once

#include <map>
#include <memory>
#include <vector>

#include "link/frame_link.h"
#include "pipe/completion_queue.h"
#include "pipe/setup.h"

namespace tensorway::detail {

class InnerTraffic;

/// The channels of one pipe, and its route table. Owned by the progress lock.
class ChannelSet {
 public:
  class Owner {
   public:
    /// A channel has finished opening or probing, one way or the other: `choose` may now have an answer.
    virtual void on_routes_changed() = 0;

    virtual void on_channel_failed(const Error& reason) = 0;
    [[nodiscard]] virtual const std::string& label() const = 0;

   protected:
    ~Owner() = default;
  };

  /// One channel of the pipe.
  class Slot;

  ChannelSet(ContextCore& context, const Terms& terms, FrameLink& link, Owner& owner);
  ~ChannelSet();

  /// Once the terms are agreed.
  void start();
  /// Acts on what the channels have reported so far. Not from inside a channel.
  void run_completions() { completions_->run(); }
  void abort(const Error& reason);
  /// After `abort`: drops the channels, and with them their side connections.
  void release();

  /// The slot of the best channel that works, or nothing while that is being found out. Throws
  /// `Overloaded` if an end is out of descriptors, and else `InvalidArgument` if none works; if a new pipe
  /// might fare better, it gives nothing instead, and this pipe is about to end.
  std::optional<std::uint16_t> choose(Device source, Device target, std::size_t bytes);
  /// Lets `choose` try again the channels that could not open for lack of descriptors.
  void retry_starved();

  void send(std::uint16_t slot, TransferId id, Ranges source, Completion done);
  void revoke(std::uint16_t slot, TransferId id);
  /// Throws `InvalidMessage` unless this end told the peer that it can receive through `slot`.
  void check_receiving(std::uint16_t slot, Device source, Device target) const;
  void recv(std::uint16_t slot, TransferId id, Ranges target, Completion done);
  void discard(std::uint16_t slot, TransferId id);
  bool stop_receiving(std::uint16_t slot, TransferId id);

  void on_frame(const FrameHeader& header, Bytes body);
  void describe(PipeInfo& info) const;
  void describe(PeerMetrics& metrics) const;

 private:
  /// The channel that `slot` leaves a transfer of this size to, if any.
  [[nodiscard]] Slot* stand_in(const Slot& slot, DeviceType source, DeviceType target,
                               std::size_t bytes) const;
  void describe_routes(DeviceType source, DeviceType target, std::vector<Route>& routes) const;
  void log_fallbacks(const Slot& chosen, Device source, Device target);
  void no_route(Device source, Device target);
  void routes_changed();
  [[nodiscard]] Slot& at(std::uint16_t slot) const;
  /// The slot for the next attempt at the channel of one that has ended. Null if the numbers are used up.
  Slot* successor_of(const Slot& ended);

  ContextCore& context_;
  const Terms& terms_;
  FrameLink& link_;
  Owner& owner_;
  bool started_ = false;
  /// By number. Each further attempt at a channel has a slot of its own, so that no frame of an earlier one
  /// can reach it; its number is higher by the number of channels.
  std::map<std::uint16_t, std::shared_ptr<Slot>> slots_;
  /// The latest attempt at each channel.
  std::vector<Slot*> latest_;
  /// Those that reach the peer, in the order of this end's configuration.
  std::vector<Slot*> preferred_;
  const std::shared_ptr<CompletionQueue> completions_;
  const std::unique_ptr<InnerTraffic> inner_;
};

}  // namespace tensorway::detail
