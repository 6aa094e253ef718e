#include "stream_channel.h"

#include <limits>

namespace tensorway::channels {
namespace {

constexpr std::size_t kAnyNumber = std::numeric_limits<std::size_t>::max();

}  // namespace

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
}

void StreamChannel::recv(TransferId id, Ranges target, Completion done) {
  in_.transfers.emplace(id, Transfer{Cursor(target), std::move(done)});
  tell(id, Word::kGo);
  if (in_.current == nullptr) in_.blocked = true;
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
  if (word != Word::kDone || (transfer.started && transfer.cursor.remaining() > 0)) {
    throw InvalidMessage("it answers a transfer out of turn");
  }
  // The answer can overtake the step that wrote the last bytes; then that step completes the transfer.
  transfer.acknowledged = true;
  if (&transfer == out_.current) return host_.delivered(found->first);
  out_.transfers.extract(found).mapped().done(std::nullopt);
}

void StreamChannel::on_ready(Readiness ready) {
  if (ready.write) out_.blocked = false;
  if (ready.read) in_.blocked = false;
  if (const Failure failure = attempt([this] { advance(); })) host_.fail(*failure);
}

void StreamChannel::advance() {
  if (out_.current == nullptr && !turns_.empty()) begin_outgoing_segment();
  if (in_.current == nullptr && !in_.transfers.empty() && !in_.blocked) begin_incoming_segment();
  for (Flow* flow : {&out_, &in_}) {
    if (flow->current == nullptr || flow->blocked || std::exchange(flow->copying, true)) continue;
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
  out_.current = &out_.transfers.at(id);
  out_.pieces.assign({piece_of(bytes_of(out_.header))});
  out_.header = {id, out_.current->cursor.take(kStepBytes, kAnyNumber, out_.pieces)};
  out_.rest = out_.pieces;
}

void StreamChannel::begin_incoming_segment() {
  header_filled_ += side_->read(std::array{piece_of(bytes_of(in_.header).subspan(header_filled_))});
  in_.blocked = header_filled_ < sizeof in_.header;
  if (in_.blocked) return;
  header_filled_ = 0;
  const auto found = in_.transfers.find(in_.header.id);
  if (found == in_.transfers.end() || in_.header.size == 0 ||
      in_.header.size > std::min(found->second.cursor.remaining(), kStepBytes)) {
    throw InvalidMessage("it sends bytes that were not asked for");
  }
  in_.current = &found->second;
  in_.pieces.clear();
  in_.current->cursor.take(in_.header.size, kAnyNumber, in_.pieces);
  in_.rest = in_.pieces;
}

void StreamChannel::copy(Flow& flow) {
  const Failure failure = attempt([&] {
    for (std::size_t moved = 1; moved > 0 && !flow.rest.empty(); consume(flow.rest, moved)) {
      moved = &flow == &out_ ? side_->write(flow.rest) : side_->read(flow.rest);
    }
  });

  const Engine::Lock lock(engine_);
  flow.copying = false;
  if (aborted_) return fail_transfers(flow, *aborted_);
  if (failure) return host_.fail(*failure);
  flow.blocked = !flow.rest.empty();
  if (!flow.blocked) end_segment(flow);
  if (!aborted_) on_ready({});
}

void StreamChannel::end_segment(Flow& flow) {
  const Transfer& transfer = *std::exchange(flow.current, nullptr);
  const TransferId id = flow.header.id;
  const bool sending = &flow == &out_;
  if (transfer.cursor.remaining() > 0) {
    if (sending) turns_.push_back(id);
    return;
  }
  if (!sending) tell(id, Word::kDone);
  if (!sending || transfer.acknowledged) flow.transfers.extract(id).mapped().done(std::nullopt);
}

void StreamChannel::abort(const Error& reason) {
  aborted_ = reason;
  if (side_) side_->close();
  for (Flow* flow : {&out_, &in_}) {
    if (!flow->copying) fail_transfers(*flow, reason);
  }
}

void StreamChannel::fail_transfers(Flow& flow, const Error& reason) {
  flow.current = nullptr;
  for (const auto& [id, transfer] : std::exchange(flow.transfers, {})) transfer.done(reason);
}

}  // namespace tensorway::channels
