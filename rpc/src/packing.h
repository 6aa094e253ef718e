#pragma once

#include "tensorway/detail/context_core.h"
#include "tensorway/rpc/message.h"

namespace tensorway::rpc::detail {

using tensorway::detail::ContextCore;
using tensorway::detail::Deque;
using tensorway::detail::Incoming;
using tensorway::detail::make_pooled;
using tensorway::detail::Map;
using tensorway::detail::PipeEnd;
using tensorway::detail::Promise;
using tensorway::detail::Traffic;
using tensorway::detail::Vector;

// On a pipe, a message is a `Header` as metadata, the payload as the first buffer, and then the tensors. So a
// large payload leaves the control connection just as a large tensor does.

/// Which side of a `sync` a message belongs to: see `Activity`.
using Epoch = std::uint32_t;
/// As a cut, that of `join`.
inline constexpr Epoch kEveryEpoch = 0xffff'ffff;

/// The caller is a handler or callback, which may hold a thread until it has its answer.
inline constexpr std::uint8_t kNested = 1;
// Of a barrier report: something has begun since the last one, there was no last one, or the last one is off.
inline constexpr std::uint8_t kRestless = 2;
inline constexpr std::uint8_t kFirstReport = 4;
inline constexpr std::uint8_t kWithdrawn = 8;

struct Header {
  MessageId id = 0;
  MessageType type = MessageType::EXCEPTION;
  std::uint8_t flags = 0;
  /// What an `EXCEPTION` becomes at the caller.
  ErrorKind error = ErrorKind::kRemote;
  /// In a barrier report, the cut.
  Epoch epoch = 0;
};

// The agent's own types. It answers them under the progress lock, however busy its handlers are.
inline constexpr auto kFlush = static_cast<MessageType>(0x01);
inline constexpr auto kBarrier = static_cast<MessageType>(0x05);
inline constexpr auto kOwnResponse = static_cast<MessageType>(0x02);

constexpr bool is_agents_own(MessageType type) { return static_cast<unsigned>(type) < 0x10; }

/// A message ready for a pipe. It holds the tensors' owners, so those must not be dropped under the lock.
class Packed {
 public:
  /// Throws as `Pipe::send` does.
  Packed(Message message, Lane lane, Traffic traffic);

  [[nodiscard]] tensorway::detail::Envelope envelope() const {
    return {bytes_of(header), buffers_, lane_, traffic_};
  }

  Header header;

 private:
  Vector<Buffer> buffers_;
  Lane lane_;
  Traffic traffic_;
};

/// Throws `InvalidMessage` if the peer is no agent.
Header header_of(const Incoming& incoming);

/// Allocates the message and copies what came with its descriptor. Without the lock. Throws `Overloaded`, or
/// `InvalidArgument` for a tensor that is not for the CPU.
Message unpack(ContextCore& context, const Incoming& incoming, const Header& header);

/// Unpacks a message and brings in its bulk buffers, then calls `done` under the lock with the message or,
/// if that is null, with why there is none. Call it under the lock; the allocating is deferred.
void fetch(const std::shared_ptr<ContextCore>& context, std::shared_ptr<PipeEnd> pipe,
           std::shared_ptr<Incoming> incoming, const Header& header,
           Callback<void(Message*, const Failure&)> done);

}  // namespace tensorway::rpc::detail
