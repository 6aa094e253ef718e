#include "stream_channel.h"

#include <array>

#include "tensorway/backend/offload.h"

namespace tensorway::channels {

void StreamChannel::open() {
  host_.open_side(transport_, Transport::Load::kBulk, [this](std::unique_ptr<Connection> side) {
    side_ = std::move(side);
    side_->observe(*this);
    host_.opened(std::nullopt);
  });
}

void StreamChannel::abort(const Error& reason) {
  closed_ = reason;
  stall_check_.stop();
  if (side_) side_->close();
  sends_.abort(reason);
  receives_.abort(reason);
}

// The sender.

void StreamChannel::send(TransferId id, Ranges source, Completion done) {
  sends_.add(id, source, std::move(done))->cursor = Cursor(source);
  early_out_.add(id);
  stall_check_.start();
  advance();
}

void StreamChannel::on_control(Bytes message) {
  WireReader reader(message);
  const std::shared_ptr<Entry> transfer = sends_.at(reader.get<TransferId>());
  const auto word = reader.get<Word>();
  if (word != Word::kDone && (word != Word::kGo || transfer->answered))
    throw InvalidMessage("it answers a transfer out of turn");
  if (!std::exchange(transfer->answered, true)) {
    early_out_.refund(transfer->id());
    if (!transfer->marker_sent) turns_.push_back(transfer);
  }
  if (word == Word::kDone) sends_.remove(transfer->id());
  advance();
}

void StreamChannel::write_next() {
  // While the window has room, the older transfer goes first, whichever the receiver has asked for.
  const std::size_t allowance = early_out_.allowance();
  if (allowance > 0 && (turns_.empty() || early_out_.next() < turns_.front()->id())) {
    write_segment(sends_.at(early_out_.next()), allowance);
    return early_out_.charge(out_.header());
  }
  if (turns_.empty()) return;
  const std::shared_ptr<Entry> transfer = std::move(turns_.front());
  turns_.pop_front();
  write_segment(transfer, kStepBytes);
  if (transfer->marker_sent) return;
  // The end marker need not wait for the others' turns.
  transfer->cursor.remaining() > 0 ? turns_.push_back(transfer) : turns_.push_front(transfer);
}

void StreamChannel::write_segment(const std::shared_ptr<Entry>& transfer, std::size_t most_bytes) {
  transfer->marker_sent = !transfer->live() || transfer->cursor.remaining() == 0;
  if (transfer->marker_sent)
    return out_.start({transfer->id(), 0, transfer->live() ? Kind::kComplete : Kind::kRevoked}, {}, nullptr);
  detail::Vector<iovec> pieces;
  const auto size = static_cast<std::uint32_t>(transfer->cursor.take(most_bytes, SIZE_MAX, pieces));
  out_.start({transfer->id(), size, Kind::kData}, pieces, transfer);
}

std::optional<std::size_t> StreamChannel::undelivered() const {
  if (sends_.entries().empty()) return std::nullopt;
  // A receiver does not read until it has answered a transfer.
  const auto answered = [](const auto& entry) { return entry.second->answered; };
  return std::ranges::any_of(sends_.entries(), answered) ? side_->undelivered() : 0;
}

// The receiver.

void StreamChannel::recv(TransferId id, Ranges target, Completion done) {
  // The sender may close the pipe at "done", which would fail a receive whose copies are still under way.
  const auto transfer = receives_.add(id, target, [this, id, done = std::move(done)](const Failure& outcome) {
    if (!receives_.aborted()) tell(id, Word::kDone);
    done(outcome);
  });
  transfer->cursor = Cursor(target);
  tell(id, Word::kGo);
  // Most likely nothing has arrived yet, so wait for readiness instead of trying to read.
  in_.blocked |= in_.idle();
  advance(attempt(ErrorKind::kPeerLost, [&] { deliver_early(id); }));
}

void StreamChannel::discard(TransferId id) {
  if (receives_.find_or_add(id)->live()) tell(id, Word::kDone);
  receives_.end(id, std::nullopt);
  advance(attempt(ErrorKind::kPeerLost, [&] { deliver_early(id); }));
}

bool StreamChannel::stop_receiving(TransferId id) {
  receives_.end(id, receive_stopped());
  return true;
}

void StreamChannel::read_header() {
  header_bytes_read_ += side_->read(std::array{piece_of(bytes_of(next_header_).subspan(header_bytes_read_))});
  in_.blocked = header_bytes_read_ < sizeof next_header_;
  if (in_.blocked) return;
  header_bytes_read_ = 0;
  if (const std::shared_ptr<Entry> transfer = receives_.find(next_header_.id))
    return in_.start(next_header_, accept(*transfer, next_header_), transfer);
  const iovec buffer = early_in_.add(next_header_);
  if (buffer.iov_len > 0) in_.start(next_header_, std::array{buffer}, nullptr);
}

/// Ends the transfer at an end marker. For data, gives the places of its bytes, which count only if the
/// transfer is live.
detail::Vector<iovec> StreamChannel::accept(Entry& transfer, const SegmentHeader& header) {
  const auto [id, size, kind] = header;
  const bool live = transfer.live();
  detail::Vector<iovec> pieces;
  if (kind == Kind::kRevoked || (kind == Kind::kComplete && (!live || transfer.cursor.remaining() == 0))) {
    receives_.remove(id, kind == Kind::kRevoked ? revoked() : Failure());
    return pieces;
  }
  if (kind != Kind::kData || size == 0 || size > kStepBytes || (live && size > transfer.cursor.remaining()))
    throw InvalidMessage("it sends a segment that does not fit its transfer");
  live ? void(transfer.cursor.take(size, SIZE_MAX, pieces)) : pieces.push_back({nullptr, size});
  return pieces;
}

void StreamChannel::deliver_early(TransferId id) {
  // If one of them is still being read, its last step comes back here.
  if (!receives_.find(id) || (!in_.idle() && in_.header().id == id)) return;
  for (EarlySegments::Segment& segment : early_in_.take(id)) {
    const std::shared_ptr<Entry> transfer = receives_.at(id);
    detail::Vector<iovec> pieces = accept(*transfer, segment.header);
    if (!transfer->live()) continue;
    transfer->begin_copy();
    run_step(
        engine_,
        [bytes = std::move(segment.bytes), pieces = std::move(pieces)] { scatter(bytes.get(), pieces); },
        [self = shared_from_this(), transfer](const Failure& failure) { transfer->end_copy(failure); });
  }
}

// The connection.

void StreamChannel::on_ready(Readiness ready) {
  if (ready.write) out_.blocked = false;
  if (ready.read) in_.blocked = false;
  advance();
}

void StreamChannel::advance(const Failure& failure) {
  if (!closed_) closed_ = failure;
  if (!closed_)
    closed_ = attempt(ErrorKind::kPeerLost, [this] {
      for (int headers = 1; in_.idle() && !in_.blocked && !receives_.entries().empty(); ++headers) {
        read_header();
        // Or a peer could hold the lock for good with end markers. Readiness comes again.
        in_.blocked |= headers == 64 && in_.idle();
      }
      if (out_.idle()) write_next();
      post_step(in_);
      post_step(out_);
      side_->want({.read = in_.blocked && !receives_.entries().empty(), .write = out_.blocked});
    });
  if (!closed_) return;
  side_->close();
  // A peer that has closed the pipe may still be delivering its last messages on the control connection. So
  // the failure ends the pipe only when a transfer needs this one.
  if (sends_.any_live() || receives_.any_live()) host_.fail(*closed_);
}

void StreamChannel::post_step(SegmentMover& mover) {
  if (!mover.claim_step()) return;
  engine_.post_step([this, self = shared_from_this(), &mover] {
    std::size_t moved = 0;
    Failure failure = attempt(ErrorKind::kPeerLost, [&] { moved = mover.move_bytes(engine_, *side_); });
    const Engine::Lock lock(engine_);
    mover.end_step();
    if (&mover == &out_) stall_check_.count_written(moved);
    if (&mover == &in_ && !failure)
      failure = attempt(ErrorKind::kPeerLost, [this] { deliver_early(in_.header().id); });
    advance(failure);
  });
}

}  // namespace tensorway::channels
