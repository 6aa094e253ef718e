#pragma once

#include <algorithm>

#include "engine/socket_reader.h"
#include "tensorway/backend/transport.h"
#include "tensorway/backend/wire.h"

namespace tensorway::detail {

/// The values travel on the wire.
enum class FrameType : std::uint16_t {
  kMessage = 1,       ///< A descriptor, with its small buffers.
  kStart = 2,         ///< A transfer is on its way through the channel in `slot`.
  kCancel = 3,        ///< A transfer has no usable channel or, if no reason is given, has timed out.
  kCredit = 4,        ///< The receiver has taken messages off its queue.
  kChannelOpen = 5,   ///< Asks the peer to create its end of the channel.
  kChannelState = 6,  ///< Whether that has succeeded, and if not, why.
  kSideInvite = 7,    ///< Where to dial the channel's side connection.
  kChannelControl = 8,
  kGoodbye = 9,
  kInner = 10,  ///< The channel in `slot` has started a transfer through another.
  kHeartbeat = 11,
};

struct FrameHeader {
  std::uint32_t size;
  FrameType type;
  /// The channel that the frame concerns.
  std::uint16_t slot;
};

/// Sends and receives the frames of a pipe's control connection, and never stops reading. Owned by the
/// progress lock.
class FrameLink final : Connection::Observer, Pollable, SocketReader {
 public:
  /// Never called from inside `send`.
  class Handler {
   public:
    /// What it throws comes back as `on_broken`.
    virtual void on_frame(const FrameHeader& header, Bytes body) = 0;
    /// `flushed()` has grown.
    virtual void on_flushed() = 0;
    virtual void on_broken(const Error& error) = 0;

   protected:
    ~Handler() = default;
  };

  /// Gathers the frames sent during its life into one write. `on_flushed` is not called for that write.
  class CoalescedWrite {
   public:
    explicit CoalescedWrite(FrameLink& link) : link_(link) { ++link.coalescing_; }
    CoalescedWrite(const CoalescedWrite&) = delete;
    CoalescedWrite& operator=(const CoalescedWrite&) = delete;
    ~CoalescedWrite();

   private:
    FrameLink& link_;
  };

  FrameLink(Engine& engine, const Config& config, Handler& handler);

  /// Frames sent before this are queued.
  void attach(std::unique_ptr<Connection> connection);
  void close();

  /// Writes at once what the connection takes, and copies the rest. `pieces[0]` is left for the header. In a
  /// burst, small messages wait for the next poll, so that many cost one write.
  void send_pieces(FrameType type, std::uint16_t slot, std::span<iovec> pieces);
  void send(FrameType type, std::uint16_t slot = 0, Bytes body = {});
  /// Writes the messages that wait for a poll, and tells the handler.
  void end_batch();

  /// Inside `on_frame`: hands over the buffer that holds `body`, if that fills over half of it. Otherwise it
  /// gives an empty one, and the handler has to copy what it keeps.
  Vector<std::byte> take_input(Bytes body);

  /// Total bytes given to `send`, written to the connection, and read from it.
  [[nodiscard]] std::uint64_t queued() const { return queued_; }
  [[nodiscard]] std::uint64_t flushed() const { return flushed_; }
  [[nodiscard]] std::uint64_t received() const { return received_; }
  /// Total bytes that have reached the peer.
  [[nodiscard]] std::uint64_t delivered() const {
    return flushed_ - std::min<std::uint64_t>(flushed_, connection_->undelivered());
  }

 private:
  void on_ready(Readiness ready) override;
  bool try_read() override;
  bool poll() override;
  bool arm() override { return false; }
  void disarm() override {}
  void set_pollable(bool pollable);
  void receive();
  [[nodiscard]] Bytes unconsumed() const { return {input_.data() + consumed_, filled_ - consumed_}; }
  void write(std::span<iovec>& pieces);
  void flush();
  void update_wants();

  Engine& engine_;
  Handler& handler_;
  const std::size_t max_frame_bytes_;
  /// More bytes than `output_` can ever hold for a peer that follows the protocol, even a frozen one.
  const std::uint64_t max_unflushed_;
  std::unique_ptr<Connection> connection_;
  /// False once closed, or once a write has failed. The next reads deliver what has arrived, then the error.
  bool writable_ = true;
  int coalescing_ = 0;
  /// The frames in `output_` that wait for a poll, and not for room in the connection.
  std::size_t batched_ = 0;
  /// True from the start of a batch until the next poll, which writes it and calls `on_flushed`.
  bool pollable_ = false;

  Vector<std::byte> input_;
  /// The bytes of `input_` that have been read, and of those the ones that went to the handler.
  std::size_t filled_ = 0;
  std::size_t consumed_ = 0;
  Vector<std::byte> output_;
  std::size_t output_begin_ = 0;
  std::uint64_t queued_ = 0;
  std::uint64_t flushed_ = 0;
  std::uint64_t received_ = 0;
};

}  // namespace tensorway::detail
