#pragma once

#include <memory>
#include <string>

#include "cursor.h"

namespace tensorway::channels {

/// Moves payloads over a side connection. Called under the progress lock; the copies run outside it.
///
/// The receiver says "go" once it has the memory, so every byte on the stream has a place waiting for it and
/// no transfer can block another. The sender cuts transfers into segments and takes them in turn. A last,
/// empty segment says whether the bytes before it stand, and the receiver answers "done".
class StreamChannel final : public Channel,
                            public std::enable_shared_from_this<StreamChannel>,
                            Connection::Observer {
 public:
  /// `transport` as for `ChannelHost::open_side`.
  StreamChannel(ChannelHost& host, std::string transport)
      : host_(host), engine_(host.engine()), transport_(std::move(transport)) {}

  void open() override;
  void send(TransferId id, Ranges source, Completion done) override;
  void revoke(TransferId id) override;
  void recv(TransferId id, Ranges target, Completion done) override;
  void discard(TransferId id) override { tell(id, Word::kDone); }
  void on_control(Bytes message) override;
  void abort(const Error& reason) override;

 private:
  enum class Word : std::uint64_t { kGo = 1, kDone = 2 };
  enum class Kind : std::uint32_t { kData = 1, kComplete = 2, kRevoked = 3 };

  struct SegmentHeader {
    TransferId id;
    std::uint32_t size;
    Kind kind;
  };

  struct Transfer {
    Cursor cursor;
    /// Empty once it has been called.
    Completion done;
    // Of a send.
    bool started = false;
    bool ended = false;
    bool revoked = false;

    void complete(const Failure& failure);
  };

  /// One direction of the stream. While it is `copying`, a step owns `header` and the pieces.
  struct Flow {
    detail::Map<TransferId, Transfer> transfers;
    /// Whether a segment is under way; then `rest` is what is left of it.
    bool active = false;
    SegmentHeader header{};
    detail::Vector<iovec> pieces;
    std::span<iovec> rest;
    bool copying = false;
    bool blocked = false;
  };

  void tell(TransferId id, Word word);
  void on_ready(Readiness ready) override;
  void advance();
  void update_wants();
  void begin_outgoing_segment();
  void begin_incoming_segment();
  void copy(Flow& flow);
  /// Lets go of a revoked send's memory in the middle of its segment.
  void pad_if_revoked();
  /// The control connection's heartbeats say nothing of this one, which a firewall may cut alone.
  void watch_delivery(std::size_t undelivered, int stalled_looks);
  static void fail_transfers(Flow& flow, const Error& reason);

  ChannelHost& host_;
  Engine& engine_;
  const std::string transport_;
  std::unique_ptr<Connection> side_;
  Failure aborted_;
  Flow out_;
  Flow in_;
  /// Sends that have started and not ended, whose turn comes in this order.
  detail::Deque<TransferId> turns_;
  std::size_t header_filled_ = 0;
  std::uint64_t written_ = 0;
  Engine::TimerId delivery_;
};

}  // namespace tensorway::channels
