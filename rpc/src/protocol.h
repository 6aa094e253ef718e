#pragma once

#include "device_placement.h"
#include "tensorway/detail/context_core.h"
#include "tensorway/rpc/detail/call_details.h"
#include "tensorway/rpc/message.h"

namespace tensorway::rpc::detail {

class AgentCore;

using tensorway::detail::ContextCore;
using tensorway::detail::Deque;
using tensorway::detail::Incoming;
using tensorway::detail::List;
using tensorway::detail::make_pooled;
using tensorway::detail::Map;
using tensorway::detail::PipeEnd;
using tensorway::detail::Promise;
using tensorway::detail::Traffic;
using tensorway::detail::Vector;

// On a pipe, a message is a `Header` as metadata, the payload as the first buffer, and then the tensors. So a
// large payload leaves the control connection just as a large tensor does. After a request's header come its
// `CallDetails`, if it has `kDetails`, and the entries of its device map, so that the callee can place the
// response without knowing its callers' options. With `kReferences`, the metadata ends with a manifest and
// its size. That way the receiver learns of them even if it never takes the message.

/// Counts a worker's calls of `sync`. Each message carries one: see `WorkCounter`.
using Epoch = std::uint32_t;
/// The cutoff of `join`, which waits for all work.
inline constexpr Epoch kAllEpochs = 0xffff'ffff;

/// Messages of up to this many bytes have windows and budgets of their own, so they never wait for larger
/// ones.
inline constexpr std::size_t kSmallMessage = std::size_t{1} << 20;

/// The bits of `Header::flags` follow. This one says that the caller is a handler or callback, which may hold
/// a thread until it has its response.
inline constexpr std::uint8_t kNested = 1;
// In a barrier report: work has begun since the last report; this is the first report; the last report is
// withdrawn.
inline constexpr std::uint8_t kHadWork = 2;
inline constexpr std::uint8_t kFirstReport = 4;
inline constexpr std::uint8_t kWithdrawn = 8;
/// In a request that is no control message: its `CallDetails` follow the header.
inline constexpr std::uint8_t kDetails = 2;
/// In a response: it is an item of a stream, and the call goes on.
inline constexpr std::uint8_t kItem = 4;
/// The metadata ends with a manifest of the message's references.
inline constexpr std::uint8_t kReferences = 16;
/// The manifest began in the `kManifestPart` before this message.
inline constexpr std::uint8_t kContinued = 32;
/// In a response: `Message::in_place`.
inline constexpr std::uint8_t kInPlace = 64;
/// In a request: the handler runs even after a `kExpired`.
inline constexpr std::uint8_t kRunsLate = 128;

struct Header {
  MessageId id = 0;
  MessageType type = MessageType::EXCEPTION;
  std::uint8_t flags = 0;
  /// What an `EXCEPTION` becomes at the caller.
  ErrorKind error = ErrorKind::kRemote;
  /// In a barrier report, the cutoff.
  Epoch epoch = 0;
};

// Control messages. The agent handles them under the progress lock, however busy its handlers are.
/// Answered at once, which shows that all earlier messages on the pipe have arrived.
inline constexpr auto kFlush = static_cast<MessageType>(0x01);
/// A report to the `BarrierCoordinator`.
inline constexpr auto kBarrier = static_cast<MessageType>(0x05);
/// Answered with the `MemberRecord`s of an open group.
inline constexpr auto kMembers = static_cast<MessageType>(0x09);
/// A long poll for changes among those: see `MemberPublisher`. With `kWithdrawn`, the sender stops watching.
inline constexpr auto kWatchMembers = static_cast<MessageType>(0xe5);
/// Answered once all members have acknowledged every change up to now: see `MemberPublisher::on_sync`.
inline constexpr auto kSyncMembers = static_cast<MessageType>(0xe9);
/// The metadata holds the `Seniority` and the URL of the sender's leader.
inline constexpr auto kLeader = static_cast<MessageType>(0xd7);
/// The sender leaves an open group. Answered once the receiver has no call open on this pipe, and has handled
/// all that came on it. With `kWithdrawn`, the sender stays after all.
inline constexpr auto kLeave = static_cast<MessageType>(0x0d);
/// Its sender is about to end, for the cause in the metadata.
inline constexpr auto kFatalError = static_cast<MessageType>(0xe1);
inline constexpr std::size_t kMaxCauseBytes = 4096;
/// The response to a control request.
inline constexpr auto kControlResponse = static_cast<MessageType>(0x02);
/// The first message each way: see `Hello`.
inline constexpr auto kHello = static_cast<MessageType>(0x03);
/// Says why its sender is about to close the pipe.
inline constexpr auto kReject = static_cast<MessageType>(0x07);
/// A test of whether the peer is alive, and its answer.
inline constexpr auto kPing = static_cast<MessageType>(0x0b);
inline constexpr auto kPong = static_cast<MessageType>(0x0f);
/// Carries the id of a call. The callee answers that call with `Cancelled`, or sends `kCancelRefused` if it
/// has started.
inline constexpr auto kCancel = static_cast<MessageType>(0xeb);
inline constexpr auto kCancelRefused = static_cast<MessageType>(0xef);
/// Carries the id of a call that its caller has given up. The values that it was to create fail with
/// `TimedOut`. Unless the callee has answered that call, it sends `kCallState`, with a few words in the
/// metadata.
inline constexpr auto kExpired = static_cast<MessageType>(0xdb);
inline constexpr auto kCallState = static_cast<MessageType>(0x113);
/// Carries the id of a call to an actor that has left the actor's queue, but will be answered later.
inline constexpr auto kMethodStarted = static_cast<MessageType>(0x123);
/// Carries the id of a call that streams, and in the metadata the `StreamCredit` for what has been read.
inline constexpr auto kStreamCredit = static_cast<MessageType>(0x117);
/// A probe of the `WaitGraph`. The first goes to the callee of the call with its id, and the second to the
/// caller.
inline constexpr auto kProbe = static_cast<MessageType>(0x11b);
inline constexpr auto kReaderProbe = static_cast<MessageType>(0x11f);
/// Answered with the `ReferenceId` of the actor whose name is the metadata, or with nothing.
inline constexpr auto kFindActor = static_cast<MessageType>(0x119);
/// Answered with the receiver's status. The second may come from outside the group, in place of a hello, and
/// is answered with that of all workers. Its metadata is the time-out in milliseconds.
inline constexpr auto kStatus = static_cast<MessageType>(0x111);
inline constexpr auto kGroupStatus = static_cast<MessageType>(0x115);
// The next two carry their contents in the metadata, which never waits for credit.
/// A frame of a `ReliableNoteQueue`.
inline constexpr auto kNotes = static_cast<MessageType>(0xe3);
/// A piece of a manifest that is too long for its message's metadata, sent just ahead of that message.
inline constexpr auto kManifestPart = static_cast<MessageType>(0xe7);
inline constexpr std::size_t kManifestPartBytes = kMaxMetadataBytes / 2;

constexpr bool is_control(MessageType type) {
  const unsigned family = static_cast<unsigned>(type) >> 4;
  return family == 0x0 || family == 0xe || family == 0x11 || family == 0x12 || type == kExpired ||
         type == kLeader;
}

/// An amount of a stream's items.
struct StreamCredit {
  std::uint64_t items = 0;
  std::uint64_t bytes = 0;
};

/// A lane that its sender has numbered, or else that of its calls to one actor.
using LaneId = std::pair<Lane, ReferenceId>;

/// A copy of `CallDetails::function` that takes no memory from the heap.
using FunctionName = Vector<char>;
inline std::string_view text_of(const FunctionName& name) { return {name.data(), name.size()}; }

/// A user's text with its control characters escaped, for a message that a terminal may show.
std::string printable(std::string_view text);

inline double seconds_of(Clock::duration duration) { return std::chrono::duration<double>(duration).count(); }

std::size_t total_size(const auto& buffers) {
  std::size_t bytes = 0;
  for (const auto& buffer : buffers) bytes += buffer.size;
  return bytes;
}

/// Call this under the lock. Once `future` is done, `action` runs under the lock, and is destroyed outside
/// it.
template <typename T, typename Action>
void when_done(Engine& engine, const Future<T>& future, Action action) {
  engine.defer([&engine, future, action] {
    tensorway::detail::FutureAccess::on_unlock(future, [&engine, action](const Future<T>& /*done*/) {
      const Engine::Lock lock(engine);
      action();
    });
  });
}

/// A `Message` in the form that a pipe sends. It holds the tensors' owners and events, so it must not be
/// dropped under the lock if it has tensors or references.
class OutgoingMessage {
 public:
  /// `stream_events` are from `DevicePlacement::assign_targets`. Throws as `Pipe::send` does.
  OutgoingMessage(Message message, Lane lane, Traffic traffic,
                  std::shared_ptr<StreamEvents> stream_events = nullptr);

  /// For a request. Throws `InvalidArgument` if an actor's name is too long.
  void attach(const CallDetails& details, const DeviceMap& map);
  void append_metadata(Bytes more);
  [[nodiscard]] tensorway::detail::Envelope envelope();
  [[nodiscard]] const LaneId& lane() const { return lane_; }
  [[nodiscard]] bool is_method() const { return lane_.second.is_actor(); }

  Header header;
  std::vector<Reference> references;
  /// As in `Message`.
  std::size_t private_bytes = 0;

 private:
  Vector<Buffer> buffers_;
  LaneId lane_;
  Traffic traffic_;
  std::shared_ptr<StreamEvents> stream_events_;
  /// Room for the header, followed by the appended metadata. Empty if nothing was appended.
  Vector<std::byte> long_metadata_;
};

/// Throws `InvalidMessage` if the peer is no agent.
Header header_of(const Incoming& incoming);

/// The part of the manifest that is in the message's own metadata. Throws `InvalidMessage`.
Bytes manifest_of(const Incoming& incoming);

/// They point into the request. Throws `InvalidMessage`.
CallDetails details_in(const Incoming& incoming);

/// The inverse of the map that came with a request. Throws `InvalidMessage`.
DeviceMap response_map_of(const Incoming& incoming);

/// Allocates the message's payload and tensors, and copies those that came inline with the descriptor. Bulk
/// buffers stay unwritten, as do `targets`, which become its last tensors. Without the lock. Throws as
/// `DevicePlacement::allocate` does.
Message unpack(const AgentCore& agent, const Incoming& incoming, const Header& header,
               std::span<const Buffer> targets = {});

/// Unpacks a message and receives its bulk buffers. Then calls `done` under the lock, with the message, or
/// with null and the reason. Call this under the lock; it allocates after unlocking. `done` must keep the
/// agent alive. If `given_targets` is given, the last tensors are written there, and `done` waits until those
/// writes have stopped.
void receive_message(const AgentCore& agent, std::shared_ptr<PipeEnd> pipe,
                     std::shared_ptr<Incoming> incoming, const Header& header,
                     Callback<void(Message*, const Failure&)> done,
                     std::shared_ptr<const ReceiveTargets> given_targets = nullptr);

}  // namespace tensorway::rpc::detail
