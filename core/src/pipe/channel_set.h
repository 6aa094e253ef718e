#pragma once

#include <memory>
#include <vector>

#include "link/frame_link.h"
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
  void abort(const Error& reason);
  /// After `abort`: drops the channels, and with them their side connections.
  void release();

  /// The slot of the best channel that works, or nothing while that is being found out. Throws
  /// `InvalidArgument` if none does; if a new pipe might fare better, this one has been ended by then.
  std::optional<std::uint16_t> choose(Device source, Device target, std::size_t bytes);

  void send(std::uint16_t slot, TransferId id, Ranges source, Completion done);
  void revoke(std::uint16_t slot, TransferId id);
  /// Throws `InvalidMessage` unless this end told the peer that it can receive through `slot`.
  void check_receiving(std::uint16_t slot, Device source, Device target) const;
  void recv(std::uint16_t slot, TransferId id, Ranges target, Completion done);
  void discard(std::uint16_t slot, TransferId id);

  void on_frame(const FrameHeader& header, Bytes body);
  void describe(PipeInfo& info) const;
  void describe(PeerMetrics& metrics) const;

 private:
  /// The channel that `slot` leaves a transfer of this size to, if any.
  [[nodiscard]] Slot* stand_in(const Slot& slot, DeviceType source, DeviceType target,
                               std::size_t bytes) const;
  void describe_routes(DeviceType source, DeviceType target, std::vector<Route>& routes) const;
  void log_fallbacks(const Slot& chosen, Device source, Device target);
  [[noreturn]] void no_route(Device source, Device target);
  void routes_changed();
  [[nodiscard]] Slot& at(std::uint16_t slot) const;

  ContextCore& context_;
  const Terms& terms_;
  FrameLink& link_;
  Owner& owner_;
  bool started_ = false;
  std::vector<std::unique_ptr<Slot>> slots_;
  /// Those that reach the peer, in the order of this end's configuration.
  std::vector<Slot*> preferred_;
  const std::unique_ptr<InnerTraffic> inner_;
};

}  // namespace tensorway::detail
