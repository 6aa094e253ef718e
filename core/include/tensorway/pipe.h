#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "tensorway/buffer.h"
#include "tensorway/future.h"

namespace tensorway {

namespace detail {
class PipeImpl;
struct Incoming;
}  // namespace detail

inline constexpr std::size_t kMaxMetadataBytes = std::size_t{64} << 10;
/// CPU buffers travel inside the control frame, in order, as far as they fit into this many bytes.
inline constexpr std::size_t kMaxInlineBytes = std::size_t{96} << 10;

/// Messages on one lane complete in the order in which they were sent.
using Lane = std::uint32_t;
inline constexpr Lane kNoLane = 0;

struct SendOptions {
  /// Covers the wait for room in the sender's queue too. When it passes, buffers that are not across yet are
  /// taken back: the receiver gets `TimedOut`, never bytes that were written later.
  Timeout timeout{};
  Lane lane = kNoLane;
  /// Replaces `room.wait()` when the sender's queue is full, for instance to release an interpreter lock.
  /// If it throws, nothing is sent.
  void (*wait_for_room)(const Future<void>& room) = nullptr;
};

/// What the receiver is told about a buffer before it chooses the memory.
struct BufferInfo {
  std::size_t size = 0;
  Device source;
  Device target;
};

/// A message that has been announced but not received. Dropping it discards the message.
class Descriptor {
 public:
  Descriptor(Descriptor&& other) noexcept;
  Descriptor& operator=(Descriptor&& other) noexcept;
  ~Descriptor();

  [[nodiscard]] std::span<const std::byte> metadata() const;
  [[nodiscard]] std::span<const BufferInfo> buffers() const;
  [[nodiscard]] Lane lane() const;

 private:
  friend class detail::PipeImpl;
  Descriptor(std::shared_ptr<detail::PipeImpl> impl, std::shared_ptr<detail::Incoming> incoming);

  std::shared_ptr<detail::PipeImpl> impl_;
  std::shared_ptr<detail::Incoming> incoming_;
};

/// One row of a pipe's route table, for what this end sends outside control frames.
struct Route {
  DeviceType source = DeviceType::kCpu;
  DeviceType target = DeviceType::kCpu;
  /// The row holds from this many bytes up to the next row's.
  std::size_t min_bytes = 0;
  /// Best first, without those that were tried and found unusable.
  std::vector<std::string> channels;
};

/// Two devices that a channel has tried and failed to link, although it works for others.
struct Unlinked {
  Device source;
  Device target;
  std::string reason;
};

struct ChannelUse {
  std::string name;
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
  /// Of `bytes_sent`, those that the channel could not take from where they were, and so copied first.
  std::uint64_t bytes_staged = 0;
  /// Why this end cannot send through the channel. Empty if it can, or has not tried.
  std::string unusable;
  std::vector<Unlinked> unlinked;
};

/// A snapshot. All but `peer` is empty until the pipe has connected.
struct PipeInfo {
  /// As in error messages.
  std::string peer;
  /// The transport that carries control frames.
  std::string transport;
  std::vector<Route> routes;
  /// Every channel that both ends configured.
  std::vector<ChannelUse> channels;
};

/// A two-way link to one peer that carries messages: metadata plus buffers. Any thread may use it.
///
/// A call that is wrong in itself throws `InvalidArgument` or, over a limit, `InvalidMessage`, and changes
/// nothing. All that happens later is reported through the futures, as is a message over the peer's limits.
class Pipe {
 public:
  Pipe(Pipe&& other) noexcept;
  Pipe& operator=(Pipe&& other) noexcept;
  /// Closes the pipe.
  ~Pipe();

  /// Succeeds once the handshake is through. There is no need to wait for it before sending.
  [[nodiscard]] Future<void> connected() const;

  /// Copies `metadata` and announces the message. The result is a success once the control connection has
  /// taken the frame and the receiver has received or discarded every buffer outside it.
  ///
  /// When the sender's queue is full the caller waits for room, but on one of the context's own threads the
  /// result is `Overloaded`.
  Operation<void> send(std::span<const std::byte> metadata, std::span<const Buffer> buffers = {},
                       const SendOptions& options = {});

  /// The next descriptor, in send order. A time-out consumes none. Once the peer is gone, those that had
  /// arrived are still handed out; then the result is `Closed` if it closed the pipe, else `PeerLost`.
  [[nodiscard]] Future<Descriptor> next(Timeout timeout = {});

  /// Fills `targets`, which must match `descriptor.buffers()` in count, size and target device; if they do
  /// not, the descriptor stays with the caller. Messages may be received in any order. A time-out fails
  /// only the result: writes go on until the release, unless `stop_receiving` is called.
  Operation<void> receive(Descriptor&& descriptor, std::span<const Buffer> targets = {},
                          Timeout timeout = {});

  /// Gives up a receive that is under way: it fails with `Cancelled`, the rest of its message is dropped, and
  /// its release comes without the peer's help.
  void stop_receiving(const Future<void>& result);

  /// Fails what is pending with `Closed`. A message whose send had succeeded is still delivered, unless the
  /// peer takes no bytes for two seconds. Repeatable.
  void close();

  [[nodiscard]] PipeInfo info() const;

 private:
  friend class detail::PipeImpl;
  explicit Pipe(std::shared_ptr<detail::PipeImpl> impl);

  std::shared_ptr<detail::PipeImpl> impl_;
};

}  // namespace tensorway
