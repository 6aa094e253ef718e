#include "stream_channel.h"

#include <array>
#include <cstring>
#include <limits>

namespace tensorway::channels {
namespace {

constexpr int kMostHeadersAtOnce = 64;
constexpr std::size_t kAnyNumber = std::numeric_limits<std::size_t>::max();

/// Stands in for the rest of a segment whose memory was taken back. Never written; not const, so that it
/// takes no room in the library.
std::array<std::byte, kStepBytes> padding;

}  // namespace

void StreamChannel::Transfer::complete(const Failure& failure) {
  if (const Completion call = std::move(done)) call(failure);
}

void StreamChannel::open() {
  host_.open_side(transport_, Transport::Load::kBulk, [this](std::unique_ptr<Connection> side) {
    side_ = std::move(side);
    side_->observe(*this);
    host_.opened(std::nullopt);
  });
}

void StreamChannel::tell(TransferId id, Word word) {
  host_.send_control(WireWriter().put(id).put(word).bytes());
}

void StreamChannel::send(TransferId id, Ranges source, Completion done) {
  out_.transfers.emplace(id, Transfer{Cursor(source), std::move(done)});
  if (delivery_.serial == 0) watch_delivery(0, 0);
  unasked_.insert(id);
  advance_sends();
}

void StreamChannel::watch_delivery(std::size_t undelivered, int stalled_looks) {
  constexpr int kLooks = 8;
  const auto look = [this, stalled_looks, before = std::pair(written_, undelivered)] {
    delivery_ = {};
    if (out_.transfers.empty()) return;
    const std::size_t left = side_->undelivered();
    // Until it asks for something, the receiver does not read.
    const bool awaited =
        std::ranges::any_of(out_.transfers, [](const auto& entry) { return entry.second.asked; });
    const int stalled = awaited && left > 0 && before == std::pair(written_, left) ? stalled_looks + 1 : 0;
    if (stalled < kLooks) return watch_delivery(left, stalled);
    host_.fail(PeerLost("the connection for tensors has delivered nothing within peer_timeout_s"));
  };
  delivery_ = engine_.start_timer(host_.config().peer_timeout / kLooks, look);
}

void StreamChannel::revoke(TransferId id) {
  out_.transfers.at(id).revoked = true;
  withdraw(id);
}

void StreamChannel::withdraw(TransferId id) {
  unasked_.erase(id);
  if (out_.active && out_.header.id == id && out_.header.kind == Kind::kData) {
    // The step comes back here.
    if (out_.copying) return;
    for (iovec& piece : std::span(out_.pieces).subspan(1)) piece.iov_base = padding.data();
  }
  Transfer& transfer = out_.transfers.at(id);
  transfer.complete(transfer.revoked ? revoked() : Failure());
}

void StreamChannel::recv(TransferId id, Ranges target, Completion done) {
  in_.transfers.emplace(id, Transfer{Cursor(target), std::move(done)});
  tell(id, Word::kGo);
  if (!in_.active) in_.blocked = true;
  side_->want({.read = in_.blocked, .write = out_.blocked});
  detail::Vector<SegmentsAside::Segment> early = aside_.take(id);
  if (early.empty()) return;
  std::ranges::move(early, std::back_inserter(due_));
  engine_.post_step([self = shared_from_this()] {
    const Engine::Lock lock(self->engine_);
    if (!self->aborted_) self->on_ready({});
  });
}

void StreamChannel::discard(TransferId id) {
  aside_.take(id);
  tell(id, Word::kDone);
}

bool StreamChannel::stop_receiving(TransferId id) {
  scratch_.resize(kStepBytes);
  in_.transfers.at(id).stopped = true;
  withdraw_target(id);
  return true;
}

void StreamChannel::withdraw_target(TransferId id) {
  if (in_.active && in_.header.id == id && in_.header.kind == Kind::kData) {
    // The step comes back here.
    if (in_.copying) return;
    for (iovec& piece : in_.rest) piece.iov_base = scratch_.data();
  }
  in_.transfers.at(id).complete(receive_stopped());
}

void StreamChannel::on_control(Bytes message) {
  WireReader reader(message);
  const auto id = reader.get<TransferId>();
  const auto word = reader.get<Word>();
  const auto found = out_.transfers.find(id);
  if (found == out_.transfers.end() || found->second.discarded)
    throw InvalidMessage("it answers a transfer that is not under way");
  Transfer& transfer = found->second;
  unasked_.erase(id);
  if (word == Word::kGo && !std::exchange(transfer.asked, true)) {
    window_ += std::exchange(transfer.window_used, 0);
    if (!transfer.ended) turns_.push_back(id);
    return advance_sends();
  }
  if (word != Word::kDone || (transfer.asked && !transfer.ended))
    throw InvalidMessage("it answers a transfer out of turn");
  if (transfer.window_used == 0) return out_.transfers.extract(found).mapped().complete(std::nullopt);
  // Some of it has left already, and the receiver must be told where that ends.
  transfer.discarded = true;
  turns_.push_back(id);
  withdraw(id);
  if (!aborted_) advance_sends();
}

void StreamChannel::on_ready(Readiness ready) {
  if (ready.write) out_.blocked = false;
  if (ready.read) in_.blocked = false;
  if (const Failure failure = attempt(ErrorKind::kPeerLost, [this] { advance(); })) host_.fail(*failure);
}

void StreamChannel::advance() {
  while (!aborted_ && !in_.active && !due_.empty()) {
    SegmentsAside::Segment segment = std::move(due_.front());
    due_.pop_front();
    if (!in_.transfers.contains(segment.header.id)) throw InvalidMessage("it goes on after a transfer's end");
    begin_incoming_segment(segment.header);
    if (!in_.active) continue;
    in_.aside = std::move(segment.bytes);
    in_.from_aside = true;
    in_.blocked = false;
  }
  for (int headers = 1; !aborted_ && !in_.active && !in_.transfers.empty() && !in_.blocked; ++headers) {
    read_header();
    // Or a peer could hold the lock for good with empty segments. Readiness comes again.
    in_.blocked |= headers == kMostHeadersAtOnce && !in_.active;
  }
  if (aborted_) return;
  start_copying(in_);
  advance_sends();
}

void StreamChannel::advance_sends() {
  if (!out_.active) turns_.empty() ? begin_unasked_segment() : begin_turn();
  start_copying(out_);
  side_->want({.read = in_.blocked && !in_.transfers.empty(), .write = out_.blocked});
}

void StreamChannel::start_copying(Flow& flow) {
  if (!flow.active || flow.blocked || std::exchange(flow.copying, true)) return;
  engine_.post_step([self = shared_from_this(), &flow] { self->copy(flow); });
}

void StreamChannel::begin_turn() {
  const TransferId id = turns_.front();
  turns_.pop_front();
  Transfer& transfer = out_.transfers.at(id);
  begin_outgoing_segment(id, transfer, kStepBytes);
  if (transfer.discarded) {
    window_ += transfer.window_used;
    out_.transfers.erase(id);
  } else if (!transfer.ended) {
    // The empty segment need not wait for the others' turns.
    transfer.cursor.remaining() > 0 ? turns_.push_back(id) : turns_.push_front(id);
  }
}

void StreamChannel::begin_unasked_segment() {
  if (unasked_.empty() || window_ <= SegmentHeader::kLeastCost) return;
  const TransferId id = *unasked_.begin();
  Transfer& transfer = out_.transfers.at(id);
  begin_outgoing_segment(id, transfer, std::min(kStepBytes, window_ - SegmentHeader::kLeastCost));
  window_ -= out_.header.cost();
  transfer.window_used += out_.header.cost();
  if (transfer.ended) unasked_.erase(id);
}

void StreamChannel::begin_outgoing_segment(TransferId id, Transfer& transfer, std::size_t most_bytes) {
  out_.pieces.assign({piece_of(bytes_of(out_.header))});
  transfer.ended = transfer.discarded || transfer.revoked || transfer.cursor.remaining() == 0;
  if (transfer.discarded) {
    out_.header = {id, 0, Kind::kDiscarded};
  } else if (transfer.ended) {
    out_.header = {id, 0, transfer.revoked ? Kind::kRevoked : Kind::kComplete};
  } else {
    out_.header = {id, static_cast<std::uint32_t>(transfer.cursor.take(most_bytes, kAnyNumber, out_.pieces)),
                   Kind::kData};
  }
  out_.rest = out_.pieces;
  out_.active = true;
}

void StreamChannel::read_header() {
  header_filled_ += side_->read(std::array{piece_of(bytes_of(next_header_).subspan(header_filled_))});
  in_.blocked = header_filled_ < sizeof next_header_;
  if (in_.blocked) return;
  header_filled_ = 0;
  const auto [id, size, kind] = next_header_;
  if (in_.transfers.contains(id)) return begin_incoming_segment(next_header_);
  if (kind == Kind::kDiscarded) return void(aside_.take(id));
  in_.header = {};
  in_.aside = aside_.add(next_header_);
  in_.pieces.assign({iovec{in_.aside.get(), size}});
  in_.rest = in_.pieces;
  in_.active = size > 0;
}

void StreamChannel::begin_incoming_segment(const SegmentHeader& header) {
  const auto [id, size, kind] = header;
  Transfer& transfer = in_.transfers.at(id);
  Cursor& cursor = transfer.cursor;
  if (kind == Kind::kRevoked || (kind == Kind::kComplete && cursor.remaining() == 0)) {
    tell(id, Word::kDone);
    return in_.transfers.extract(id).mapped().complete(kind == Kind::kRevoked ? revoked() : Failure());
  }
  if (kind != Kind::kData || size == 0 || size > cursor.remaining() || size > kStepBytes) {
    throw InvalidMessage("it sends a segment that does not fit its transfer");
  }
  in_.header = header;
  in_.pieces.clear();
  if (transfer.stopped) {
    cursor.skip(size);
    in_.pieces.push_back({scratch_.data(), size});
  } else {
    cursor.take(size, kAnyNumber, in_.pieces);
  }
  in_.rest = in_.pieces;
  in_.active = true;
}

std::size_t StreamChannel::move_bytes(Flow& flow) {
  if (&flow == &out_) return side_->write(flow.rest);
  if (!flow.from_aside) return side_->read(flow.rest);
  std::size_t moved = 0;
  for (const iovec& piece : flow.rest) {
    std::memcpy(piece.iov_base, flow.aside.get() + moved, piece.iov_len);
    moved += piece.iov_len;
  }
  return moved;
}

void StreamChannel::copy(Flow& flow) {
  if (&flow == &in_) {
    // It may have been stopped since this step was posted, long ago if the process was frozen.
    const Engine::Lock lock(engine_);
    if (in_.header.kind == Kind::kData && in_.transfers.at(in_.header.id).stopped) {
      for (iovec& piece : in_.rest) piece.iov_base = scratch_.data();
    }
  }
  std::size_t total = 0;
  const Failure failure = attempt(ErrorKind::kPeerLost, [&] {
    for (std::size_t moved = 1; moved > 0 && !flow.rest.empty(); consume(flow.rest, moved))
      total += moved = move_bytes(flow);
  });

  const Engine::Lock lock(engine_);
  flow.copying = false;
  if (aborted_) return fail_transfers(flow, *aborted_);
  if (failure) return host_.fail(*failure);
  flow.active = flow.blocked = !flow.rest.empty();
  if (!flow.active) {
    engine_.dispose(std::move(flow.aside));
    flow.from_aside = false;
  }
  if (&flow == &out_) {
    written_ += total;
    const Transfer* sent = out_.header.kind == Kind::kData ? &out_.transfers.at(out_.header.id) : nullptr;
    if (sent != nullptr && (sent->revoked || sent->discarded)) withdraw(out_.header.id);
  } else if (in_.header.kind == Kind::kData && in_.transfers.at(in_.header.id).stopped) {
    withdraw_target(in_.header.id);
  }
  if (!aborted_) on_ready({});
}

void StreamChannel::abort(const Error& reason) {
  aborted_ = reason;
  engine_.cancel_timer(delivery_);
  if (side_) side_->close();
  for (Flow* flow : {&out_, &in_}) {
    if (!flow->copying) fail_transfers(*flow, reason);
  }
}

void StreamChannel::fail_transfers(Flow& flow, const Error& reason) {
  for (auto& [id, transfer] : std::exchange(flow.transfers, {})) transfer.complete(reason);
}

}  // namespace tensorway::channels
