#pragma once

#include <memory>
#include <set>
#include <string>

#include "cursor.h"
#include "segment.h"

namespace tensorway::channels {

/// Moves payloads over a side connection. Called under the progress lock; the copies run outside it.
///
/// The sender cuts transfers into segments. A last, empty one says whether the bytes before it stand, and the
/// receiver answers "done". The receiver says "go" once it has the memory, and from then on a transfer takes
/// turns with the others. Before that it may use the window, which saves a round trip. Such bytes wait in
/// the connection, or are put aside if they are in the way, so no transfer can block another.
class StreamChannel final : public Channel,
                            public std::enable_shared_from_this<StreamChannel>,
                            Connection::Observer {
 public:
  /// `transport` as for `ChannelHost::open_side`. Both ends must have the same `window`.
  StreamChannel(ChannelHost& host, std::string transport, std::size_t window)
      : host_(host),
        engine_(host.engine()),
        transport_(std::move(transport)),
        window_(window),
        aside_(window) {}

  void open() override;
  void send(TransferId id, Ranges source, Completion done) override;
  void revoke(TransferId id) override;
  void recv(TransferId id, Ranges target, Completion done) override;
  void discard(TransferId id) override;
  bool stop_receiving(TransferId id) override;
  void on_control(Bytes message) override;
  void abort(const Error& reason) override;

 private:
  enum class Word : std::uint64_t { kGo = 1, kDone = 2 };
  using Kind = SegmentHeader::Kind;

  struct Transfer {
    Cursor cursor;
    /// Empty once it has been called.
    Completion done;
    /// Of a receive: the rest of its bytes are dropped.
    bool stopped = false;
    // Of a send.
    bool asked = false;
    bool ended = false;
    bool revoked = false;
    bool discarded = false;
    std::size_t window_used = 0;

    void complete(const Failure& failure);
  };

  /// One direction of the stream. While it is `copying`, a step owns `header`, the pieces and `aside`.
  struct Flow {
    detail::Map<TransferId, Transfer> transfers;
    /// Whether a segment is under way; then `rest` is what is left of it.
    bool active = false;
    /// Blank for an incoming segment that is being put aside.
    SegmentHeader header{};
    detail::Vector<iovec> pieces;
    std::span<iovec> rest;
    /// Of an incoming segment that is being put aside or, if `from_aside`, was.
    std::shared_ptr<std::byte> aside;
    bool from_aside = false;
    bool copying = false;
    bool blocked = false;
  };

  void tell(TransferId id, Word word);
  void on_ready(Readiness ready) override;
  void advance();
  void advance_sends();
  void start_copying(Flow& flow);
  void begin_turn();
  void begin_unasked_segment();
  void begin_outgoing_segment(TransferId id, Transfer& transfer, std::size_t most_bytes);
  void read_header();
  void begin_incoming_segment(const SegmentHeader& header);
  void copy(Flow& flow);
  std::size_t move_bytes(Flow& flow);
  /// For a send that is revoked or discarded: lets go of its memory, even in the middle of its segment.
  void withdraw(TransferId id);
  /// The same for a receive that is stopped.
  void withdraw_target(TransferId id);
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
  /// Sends that the receiver has answered and that have not ended, whose turn comes in this order.
  detail::Deque<TransferId> turns_;
  /// The others that have more to send. They go one after the other, as a receiver mostly asks for them.
  std::set<TransferId, std::less<>, detail::PoolAllocator<TransferId>> unasked_;
  /// What is left of it.
  std::size_t window_;
  SegmentsAside aside_;
  /// Taken from there by `recv`; they come before whatever the connection has.
  detail::Deque<SegmentsAside::Segment> due_;
  /// Takes the bytes of receives that are stopped. Empty until there is one.
  detail::Vector<std::byte> scratch_;
  SegmentHeader next_header_{};
  std::size_t header_filled_ = 0;
  std::uint64_t written_ = 0;
  Engine::TimerId delivery_;
};

}  // namespace tensorway::channels
