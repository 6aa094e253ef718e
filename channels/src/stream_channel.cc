#include "stream_channel.h"

#include <array>
#include <limits>

namespace tensorway::channels {
namespace {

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
}

void StreamChannel::watch_delivery(std::size_t undelivered, int stalled_looks) {
  constexpr int kLooks = 8;
  const auto look = [this, stalled_looks, before = std::pair(written_, undelivered)] {
    delivery_ = {};
    if (out_.transfers.empty()) return;
    const std::size_t left = side_->undelivered();
    const int stalled = left > 0 && before == std::pair(written_, left) ? stalled_looks + 1 : 0;
    if (stalled < kLooks) return watch_delivery(left, stalled);
    host_.fail(PeerLost("the connection for tensors has delivered nothing within peer_timeout_s"));
  };
  delivery_ = engine_.start_timer(host_.config().peer_timeout / kLooks, look);
}

void StreamChannel::revoke(TransferId id) {
  Transfer& transfer = out_.transfers.at(id);
  transfer.revoked = true;
  if (!out_.active || out_.header.id != id || out_.header.kind != Kind::kData)
    return transfer.complete(revoked());
  if (!out_.copying) pad_if_revoked();
}

void StreamChannel::pad_if_revoked() {
  if (out_.header.kind != Kind::kData) return;
  Transfer& transfer = out_.transfers.at(out_.header.id);
  if (!transfer.revoked) return;
  for (iovec& piece : std::span(out_.pieces).subspan(1)) piece.iov_base = padding.data();
  transfer.complete(revoked());
}

void StreamChannel::recv(TransferId id, Ranges target, Completion done) {
  in_.transfers.emplace(id, Transfer{Cursor(target), std::move(done)});
  tell(id, Word::kGo);
  if (!in_.active) in_.blocked = true;
  update_wants();
}

void StreamChannel::on_control(Bytes message) {
  WireReader reader(message);
  const auto found = out_.transfers.find(reader.get<TransferId>());
  const auto word = reader.get<Word>();
  if (found == out_.transfers.end()) throw InvalidMessage("it answers a transfer that is not under way");
  Transfer& transfer = found->second;
  if (word == Word::kGo && !std::exchange(transfer.started, true)) {
    turns_.push_back(found->first);
    return advance();
  }
  if (word != Word::kDone || transfer.started != transfer.ended)
    throw InvalidMessage("it answers a transfer out of turn");
  out_.transfers.extract(found).mapped().complete(std::nullopt);
}

void StreamChannel::on_ready(Readiness ready) {
  if (ready.write) out_.blocked = false;
  if (ready.read) in_.blocked = false;
  if (const Failure failure = attempt([this] { advance(); })) host_.fail(*failure);
}

void StreamChannel::advance() {
  if (!out_.active && !turns_.empty()) begin_outgoing_segment();
  while (!aborted_ && !in_.active && !in_.transfers.empty() && !in_.blocked) begin_incoming_segment();
  if (aborted_) return;
  for (Flow* flow : {&out_, &in_}) {
    if (!flow->active || flow->blocked || std::exchange(flow->copying, true)) continue;
    engine_.post_step([self = shared_from_this(), flow] { self->copy(*flow); });
  }
  update_wants();
}

void StreamChannel::update_wants() {
  side_->want({.read = in_.blocked && !in_.transfers.empty(), .write = out_.blocked});
}

void StreamChannel::begin_outgoing_segment() {
  const TransferId id = turns_.front();
  turns_.pop_front();
  Transfer& transfer = out_.transfers.at(id);
  out_.pieces.assign({piece_of(bytes_of(out_.header))});
  transfer.ended = transfer.revoked || transfer.cursor.remaining() == 0;
  if (transfer.ended) {
    out_.header = {id, 0, transfer.revoked ? Kind::kRevoked : Kind::kComplete};
  } else {
    out_.header = {id, static_cast<std::uint32_t>(transfer.cursor.take(kStepBytes, kAnyNumber, out_.pieces)),
                   Kind::kData};
    // The empty segment need not wait for the others' turns.
    transfer.cursor.remaining() > 0 ? turns_.push_back(id) : turns_.push_front(id);
  }
  out_.rest = out_.pieces;
  out_.active = true;
}

void StreamChannel::begin_incoming_segment() {
  header_filled_ += side_->read(std::array{piece_of(bytes_of(in_.header).subspan(header_filled_))});
  in_.blocked = header_filled_ < sizeof in_.header;
  if (in_.blocked) return;
  header_filled_ = 0;
  const auto [id, size, kind] = in_.header;
  const auto found = in_.transfers.find(id);
  if (found == in_.transfers.end()) throw InvalidMessage("it sends bytes that were not asked for");
  Cursor& cursor = found->second.cursor;
  if (kind == Kind::kRevoked || (kind == Kind::kComplete && cursor.remaining() == 0)) {
    tell(id, Word::kDone);
    return in_.transfers.extract(found).mapped().complete(kind == Kind::kRevoked ? revoked() : Failure());
  }
  if (kind != Kind::kData || size == 0 || size > cursor.remaining() || size > kStepBytes) {
    throw InvalidMessage("it sends a segment that does not fit its transfer");
  }
  in_.pieces.clear();
  cursor.take(size, kAnyNumber, in_.pieces);
  in_.rest = in_.pieces;
  in_.active = true;
}

void StreamChannel::copy(Flow& flow) {
  const bool sending = &flow == &out_;
  std::size_t total = 0;
  const Failure failure = attempt([&] {
    for (std::size_t moved = 1; moved > 0 && !flow.rest.empty(); consume(flow.rest, moved)) {
      moved = sending ? side_->write(flow.rest) : side_->read(flow.rest);
      total += moved;
    }
  });

  const Engine::Lock lock(engine_);
  flow.copying = false;
  if (sending) written_ += total;
  if (aborted_) return fail_transfers(flow, *aborted_);
  if (failure) return host_.fail(*failure);
  flow.active = flow.blocked = !flow.rest.empty();
  if (sending) pad_if_revoked();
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
