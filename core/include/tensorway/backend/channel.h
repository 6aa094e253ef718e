#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>

#include "tensorway/backend/transport.h"
#include "tensorway/backend/wire.h"
#include "tensorway/buffer.h"
#include "tensorway/registry.h"

namespace tensorway {

/// Unique per pipe and direction.
using TransferId = std::uint64_t;

/// Contiguous memory, never empty. On a device, its user's streams have finished with it; the channel has
/// only to wait for its own work there before it completes the transfer.
struct Range {
  std::byte* data = nullptr;
  std::size_t size = 0;
  Device device{};
  /// Where its counterpart at the other end is. All ranges of a transfer have the same two devices.
  Device peer_device{};
};

/// Valid until the transfer's completion. Both ends of a transfer have the same sizes, range by range.
using Ranges = std::span<const Range>;

inline std::size_t total_size(Ranges ranges) {
  std::size_t total = 0;
  for (const Range& range : ranges) total += range.size;
  return total;
}

/// Called exactly once, under the lock, when nothing can touch the transfer's memory any more.
using Completion = Callback<void(const Failure&)>;

inline Error revoked() { return TimedOut("the sender timed out and took its buffers back"); }
inline Error receive_stopped() { return TimedOut("the receiver timed out and took its buffers back"); }

/// A transfer of CPU memory that one channel has another carry for it.
struct InnerTransfer {
  TransferId id = 0;
  std::uint64_t channel = 0;
};

/// What a pipe offers to each of its channels. Used under the progress lock, and not after `Channel::abort`.
///
/// No method here, and no transfer's `Completion`, calls back into the channel. The pipe queues completions,
/// `opened`, `probed` and `fail`, and acts on them in order once the channel has returned, under the lock.
class ChannelHost {
 public:
  virtual Engine& engine() = 0;
  [[nodiscard]] virtual const Config& config() const = 0;
  [[nodiscard]] virtual const Registry& registry() const = 0;
  /// True at exactly one of the two ends, for protocols that need a leader.
  [[nodiscard]] virtual bool dialled() const = 0;
  /// The network interface that a channel's own sockets should keep to: the configured one, else that of the
  /// context's first listener. Empty if there is neither, or that is loopback and the peer is on another
  /// host. Throws `InvalidArgument` if the interfaces cannot be listed.
  [[nodiscard]] virtual std::string job_interface() const = 0;

  /// Reaches `on_control` of the other end, in order.
  virtual void send_control(Bytes message) = 0;

  /// Asks for an authenticated connection of the channel's own; both ends ask, for one at a time. An empty
  /// `transport` means the one that carries control. If none can be had the channel is aborted. The dialling
  /// end must ask first, and may ask anew if the other never did. Throws `Overloaded` for lack of
  /// descriptors.
  virtual void open_side(std::string_view transport, Transport::Load load,
                         Callback<void(std::unique_ptr<Connection>)> on_open) = 0;

  /// Reports that `open` is through. The directions are independent: this end may be unable to receive, and
  /// still send.
  virtual void opened(const Failure& cannot_receive) = 0;

  /// Answers `Channel::probe`. With an obstacle, the next configured channel takes these two devices over.
  virtual void probed(Device source, Device target, const Failure& obstacle) = 0;

  /// Sends CPU memory through the best channel for that. If there is one, `note` reaches `on_inner` of the
  /// other end, which calls `recv_inner` or `discard_inner`. The rules of `Channel::send`, `revoke`, `recv`
  /// and `discard` hold. `done` comes from the pipe's queue; revoking or stopping a complete transfer does
  /// nothing.
  virtual TransferId send_inner(Bytes note, Ranges source, Completion done) = 0;
  virtual void revoke_inner(TransferId id) = 0;
  virtual void recv_inner(InnerTransfer transfer, Ranges target, Completion done) = 0;
  virtual void discard_inner(InnerTransfer transfer) = 0;
  /// As `Channel::stop_receiving`.
  virtual bool stop_inner(InnerTransfer transfer) = 0;

  /// Counts `bytes` of a send as `ChannelUse::bytes_staged`, and logs the reason once.
  virtual void note_staged(std::size_t bytes, std::string_view reason) = 0;

  /// Ends the whole pipe or, before `opened`, makes the channel unusable. `abort` follows before any further
  /// control message and before the lock is released; other calls may still come in between.
  virtual void fail(const Error& reason) = 0;

 protected:
  ~ChannelHost() = default;
};

/// One end of a way to move payloads. Called under the progress lock; copies run outside it.
///
/// `open`, `on_control` and `on_inner` may throw. That makes the channel unusable if it has not opened yet,
/// and ends the pipe if it has. The others must not throw.
class Channel {
 public:
  /// Runs without the lock, after `abort`.
  virtual ~Channel() = default;

  /// Called on both ends when either first needs the channel.
  virtual void open() = 0;

  /// Comes once for each pair of devices, other than CPU to CPU, before its first `send`. A channel that has
  /// to find out whether it can link them returns true, and calls `ChannelHost::probed` later.
  virtual bool probe(Device /*source*/, Device /*target*/) { return false; }

  /// Succeeds when the receiver has received or discarded the transfer. Control messages sent in here arrive
  /// before the other end's `recv` or `discard`.
  virtual void send(TransferId id, Ranges source, Completion done) = 0;
  /// The sender has timed out on a transfer that is not complete, and may write its memory from now on.
  /// Completes it as soon as possible, without the peer's help. The other end's `recv` must then fail with
  /// `revoked()`, unless it has only bytes from before.
  virtual void revoke(TransferId id) = 0;
  /// The receiver calls one of these two per transfer, in any order of transfers, and possibly much later.
  virtual void recv(TransferId id, Ranges target, Completion done) = 0;
  virtual void discard(TransferId id) = 0;
  /// The receiver has timed out on a `recv` that is not complete. Completes it, with any error, as soon as
  /// its memory is safe and without the peer's help, and drops the rest of its bytes. A channel that cannot
  /// returns false; then the pipe ends unless the transfer completes within two seconds.
  virtual bool stop_receiving(TransferId /*id*/) { return false; }

  virtual void on_control(Bytes message) = 0;
  virtual void on_inner(InnerTransfer /*transfer*/, Bytes /*note*/) {
    throw InvalidMessage("it sends through an inner channel, which this one never does");
  }

  /// Completes every transfer with `reason` as soon as its memory is safe, without the peer's help.
  virtual void abort(const Error& reason) = 0;
};

/// Declares what a kind of channel can do, and makes one end per pipe. Holds no state, unless it is
/// `configured` for one context.
class ChannelFactory {
 public:
  /// Transfers below `bytes` are quicker through `channel`, and go there if it is configured and usable.
  struct Deference {
    std::string_view channel;
    std::size_t bytes = 0;
  };

  virtual ~ChannelFactory() = default;

  [[nodiscard]] virtual std::string_view name() const = 0;
  [[nodiscard]] virtual Reach reach() const = 0;
  [[nodiscard]] virtual bool carries(DeviceType source, DeviceType target) const {
    return source == DeviceType::kCpu && target == DeviceType::kCpu;
  }
  [[nodiscard]] virtual Deference defers_to() const { return {}; }
  /// Why it cannot work on this machine, if it cannot.
  [[nodiscard]] virtual Failure diagnose(const Config& config) const = 0;
  /// What its user should know, if it works here but worse than it could. Empty if there is nothing.
  [[nodiscard]] virtual std::string warning(const Config& /*config*/) const { return {}; }

  /// If this factory depends on settings or keeps state, gives the one that a new context uses in its place.
  /// Runs without the lock, and may block.
  [[nodiscard]] virtual std::shared_ptr<const ChannelFactory> configured(const Config& /*config*/) const {
    return nullptr;
  }
  /// Asked of the factory that a context uses. If false, the other configured channels do as well here, and
  /// the context goes on as if this one were not configured.
  [[nodiscard]] virtual bool worthwhile() const { return true; }

  /// If true, `prepare` runs before each `create`.
  [[nodiscard]] virtual bool needs_preparing() const { return false; }
  /// For set-up that blocks, such as loading a library: runs without the lock, on several threads at once.
  /// What it throws makes the channel unusable.
  virtual void prepare(const Config& /*config*/) const {}
  [[nodiscard]] virtual std::shared_ptr<Channel> create(ChannelHost& host) const = 0;
};

}  // namespace tensorway
