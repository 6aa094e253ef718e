#pragma once

#include <memory>
#include <span>
#include <string>

#include "tensorway/backend/channel.h"
#include "tensorway/detail/promise.h"
#include "tensorway/detail/stream_events.h"
#include "tensorway/metrics.h"

namespace tensorway::detail {

// A pipe as the layers inside the library see it: under the progress lock, with no queue or future between
// a frame and whoever acts on it. `Pipe`, gets and puts, and `rpc::Agent` use it.

/// Replies have credit of their own, and are never held back by the sender's cap.
enum class Traffic : std::uint8_t { kOrdinary = 0, kReply = 1 };

/// A message to send. It only borrows what it refers to, for the length of `PipeEnd::send`.
struct Envelope {
  Bytes metadata;
  std::span<const Buffer> buffers;
  Lane lane = kNoLane;
  Traffic traffic = Traffic::kOrdinary;
  /// The work on their streams that `buffers` wait for, if any. Must not be dropped under the lock.
  std::shared_ptr<StreamEvents> stream_events{};

  /// Throws `InvalidMessage` or `InvalidArgument`. Needs no lock.
  void check() const;
  /// The same, and also for this end's limits, which `PipeEnd::send` reports only through the result.
  void check_limits(const Config& config) const;
};

/// A message as announced. All that is declared here is constant, so it may be read without the lock.
struct Incoming {
  Bytes metadata;
  std::span<const BufferInfo> buffers;
  Lane lane = kNoLane;
  Traffic traffic = Traffic::kOrdinary;
  /// The size of the buffers that go through channels, and not inline in the frame.
  std::size_t bulk_bytes = 0;
  /// Per buffer, its bytes if they came inline, else null.
  std::span<const std::byte* const> inline_data;

  void copy_inline(std::span<const Buffer> targets) const;
};

class PipeEnd {
 public:
  /// Gets the pipe's events, in order. The pipe keeps it until `on_closed`.
  class Sink {
   public:
    virtual ~Sink() = default;
    virtual void on_open(PipeEnd& /*pipe*/) {}
    /// What it throws ends the pipe.
    virtual void on_message(PipeEnd& pipe, std::shared_ptr<Incoming> message) = 0;
    virtual void on_closed(PipeEnd& pipe, const Error& reason) = 0;
    /// Only after `ContextCore::notify_at_close`.
    virtual void on_context_closed(const Error& /*reason*/) {}
  };

  virtual ~PipeEnd() = default;

  /// The name that the peer's context goes by; known from `on_open` on.
  [[nodiscard]] virtual const std::string& peer_name() const = 0;
  /// The peer's name or, if it has none, its address.
  [[nodiscard]] virtual const std::string& peer_label() const = 0;
  [[nodiscard]] virtual PipeInfo info() const = 0;
  /// For the layer above to count its calls in. Null unless `Config::metrics` is set.
  virtual PeerMetrics* meter() = 0;
  /// Whether the pipe has ended because the peer gave no sign of life for `Config::peer_timeout`.
  [[nodiscard]] virtual bool fell_silent() const = 0;

  /// Gives no future if an ordinary message may be sent now. Else one that succeeds when it is worth asking
  /// again, or fails: with `TimedOut`, or at once with `Overloaded` on one of the engine's own threads.
  virtual Future<void> room(Timeout timeout) = 0;
  /// Like `room`, for a caller that blocks no thread on the future, which only ever succeeds.
  virtual Future<void> room_later() = 0;
  /// Sends whether there is room or not. `on_failure` is called under the lock, perhaps at once, if the
  /// result is an error.
  virtual Operation<void> send(const Envelope& envelope, Timeout timeout,
                               Callback<void(const Error&)> on_failure) = 0;
  /// Acts as if the time-out of the send with this result had passed. Does nothing once that is done.
  virtual void expire(const Future<void>& sent) = 0;

  /// Calls `then` under the lock, perhaps at once, when the sender has started all of the message's
  /// transfers or never will. It starts one from a device only after its stream's earlier work.
  virtual void when_started(const std::shared_ptr<Incoming>& message, Task then) = 0;

  /// Call one of these two for every message. `receive` fills the targets that `copy_inline` does not, after
  /// the work in `stream_events`; it calls `on_result` under the lock, perhaps at once, and returns the
  /// release.
  virtual Future<void> receive(const std::shared_ptr<Incoming>& message, std::span<const Buffer> targets,
                               const std::shared_ptr<StreamEvents>& stream_events, Completion on_result) = 0;
  virtual void discard(const std::shared_ptr<Incoming>& message) = 0;
  /// Fails the message's `receive` with `reason` unless it is over, also if it is yet to be called. The
  /// release then follows without the peer's help.
  virtual void stop_receiving(const std::shared_ptr<Incoming>& message, const Error& reason) = 0;
  /// Lets the sender send more. Call it once for every message, when that no longer lies in a queue.
  virtual void return_credit(const Incoming& message) = 0;

  virtual void close(const Error& reason) = 0;
};

/// The sender's side of back-pressure. Calls `attempt`, under the lock, until that has sent its message or
/// cannot: it returns `PipeEnd::room()` if there is none, and else no future. The wait is taken off
/// `options.timeout`. Returns why it gave up, if it did.
template <typename Attempt>
Failure with_room(Engine& engine, SendOptions& options, Attempt attempt) {
  for (;;) {
    Future<void> room;
    {
      const Engine::Lock lock(engine);
      room = attempt();
    }
    if (!room.valid()) return std::nullopt;
    const Clock::time_point began = Clock::now();
    options.wait_for_room != nullptr ? options.wait_for_room(room) : room.wait();
    if (room.failure()) return room.failure();
    if (options.timeout) *options.timeout -= Clock::now() - began;
  }
}

}  // namespace tensorway::detail
