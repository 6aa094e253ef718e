#pragma once

#include <string>

#include "early.h"
#include "stall_check.h"

namespace tensorway::channels {

/// Moves payloads over a side connection. Called under the progress lock; the copies run outside it.
///
///     receiver, on the control connection:  "go" once it has the memory        "done" when it wants no more
///     sender, on the side connection:       data segments, then an end marker: complete or revoked
///
/// Transfers that the receiver has answered take turns, a segment each. The others may send early segments,
/// which wait in the connection or are buffered if they are in the way, so no transfer can block another.
class StreamChannel final : public Channel,
                            public std::enable_shared_from_this<StreamChannel>,
                            Connection::Observer {
 public:
  /// `transport` as for `ChannelHost::open_side`. Both ends must have the same `window` for early segments.
  StreamChannel(ChannelHost& host, std::string transport, std::size_t window)
      : host_(host), transport_(std::move(transport)), early_out_(window), early_in_(window) {}

  void open() override;
  void send(TransferId id, Ranges source, Completion done) override;
  void revoke(TransferId id) override { sends_.end(id, revoked()); }
  void recv(TransferId id, Ranges target, Completion done) override;
  void discard(TransferId id) override;
  bool stop_receiving(TransferId id) override;
  void on_control(Bytes message) override;
  void abort(const Error& reason) override;

 private:
  enum class Word : std::uint64_t { kGo = 1, kDone = 2 };
  using Kind = SegmentHeader::Kind;

  /// A send stays in its table until "done", and a receive until the end marker.
  struct Entry : TransferState {
    Cursor cursor;
    /// Of a send.
    bool answered = false;
    bool marker_sent = false;
  };

  void tell(TransferId id, Word word) { host_.send_control(WireWriter().put(id).put(word).bytes()); }
  void write_next();
  void write_segment(const std::shared_ptr<Entry>& transfer, std::size_t most_bytes);
  void read_header();
  detail::Vector<iovec> accept(Entry& transfer, const SegmentHeader& header);
  void deliver_early(TransferId id);
  void on_ready(Readiness ready) override;
  void advance(const Failure& failure = {});
  void post_step(SegmentMover& mover);
  [[nodiscard]] std::optional<std::size_t> undelivered() const;

  ChannelHost& host_;
  Engine& engine_ = host_.engine();
  const std::string transport_;
  std::unique_ptr<Connection> side_;
  /// Why the connection is no longer used.
  Failure closed_;
  TransferTable<Entry> sends_;
  TransferTable<Entry> receives_;
  /// Answered sends whose end marker has yet to leave, in the order of their turns.
  detail::Deque<std::shared_ptr<Entry>> turns_;
  EarlySender early_out_;
  EarlySegments early_in_;
  SegmentMover out_{/*writes=*/true};
  SegmentMover in_{/*writes=*/false};
  SegmentHeader next_header_{};
  std::size_t header_bytes_read_ = 0;
  StallCheck stall_check_{host_, [this] { return undelivered(); }};
};

}  // namespace tensorway::channels
