#include "pipe/inner_traffic.h"

namespace tensorway::detail {

TransferId InnerTraffic::send(std::uint16_t outer_slot, Bytes note, Ranges source, Completion done) {
  const TransferId id = next_id_++;
  waiting_.emplace(id, Waiting{outer_slot, {note.begin(), note.end()}, source, std::move(done)});
  route();
  return id;
}

void InnerTraffic::route() {
  // Opening a channel, and completing a transfer, may both lead back here.
  if (std::exchange(routing_, true)) return;
  while (!waiting_.empty()) {
    const TransferId id = waiting_.begin()->first;
    std::optional<std::uint16_t> slot;
    Failure no_route = closed_;
    if (!no_route)
      no_route = attempt(ErrorKind::kInvalidArgument,
                         [&] { slot = channels_.choose({}, {}, total_size(waiting_.at(id).source)); });
    if (closed_) no_route = closed_;
    if (!slot && !no_route) break;
    auto node = waiting_.extract(id);
    if (node.empty()) continue;
    no_route ? node.mapped().done(no_route) : start(id, *slot, std::move(node.mapped()));
  }
  routing_ = false;
}

void InnerTraffic::start(TransferId id, std::uint16_t slot, Waiting transfer) {
  started_->emplace(id, slot);
  channels_.send(slot, id, transfer.source,
                 [started = started_, id, done = std::move(transfer.done)](const Failure& failure) {
                   started->erase(id);
                   done(failure);
                 });
  if (closed_) return;
  link_.send(FrameType::kInner, transfer.outer_slot,
             WireWriter().put(InnerTransfer{id, slot}).append(transfer.note).bytes());
}

void InnerTraffic::revoke(TransferId id) {
  if (const auto node = waiting_.extract(id); !node.empty()) return node.mapped().done(revoked());
  if (const auto node = started_->extract(id); !node.empty() && !closed_) channels_.revoke(node.mapped(), id);
}

InnerTransfer InnerTraffic::on_started(WireReader& frame) {
  const auto transfer = frame.get<InnerTransfer>();
  if (transfer.id < next_incoming_id_ || transfer.id >= 2 * kFirstId || transfer.channel > UINT16_MAX)
    throw InvalidMessage("it starts an inner transfer out of turn");
  channels_.check_receiving(static_cast<std::uint16_t>(transfer.channel), {}, {});
  next_incoming_id_ = transfer.id + 1;
  return transfer;
}

void InnerTraffic::recv(InnerTransfer transfer, Ranges target, Completion done) {
  if (closed_) return done(closed_);
  channels_.recv(static_cast<std::uint16_t>(transfer.channel), transfer.id, target, std::move(done));
}

void InnerTraffic::discard(InnerTransfer transfer) {
  if (!closed_) channels_.discard(static_cast<std::uint16_t>(transfer.channel), transfer.id);
}

void InnerTraffic::abort(const Error& reason) {
  closed_ = reason;
  route();
}

}  // namespace tensorway::detail
