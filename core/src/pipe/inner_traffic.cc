#include "pipe/inner_traffic.h"

namespace tensorway::detail {

TransferId InnerTraffic::send(std::uint16_t outer_slot, Bytes note, Ranges source, Completion done) {
  const TransferId id = next_id_++;
  waiting_.emplace(id, Waiting{outer_slot, {note.begin(), note.end()}, source, std::move(done)});
  route();
  return id;
}

void InnerTraffic::route() {
  while (!waiting_.empty()) {
    auto& [id, transfer] = *waiting_.begin();
    std::optional<std::uint16_t> slot;
    const Failure no_route = attempt(ErrorKind::kInvalidArgument, [&, source = transfer.source] {
      slot = channels_.choose({}, {}, total_size(source));
    });
    if (!slot && !no_route) return;
    no_route ? fail(transfer, *no_route) : start(id, *slot, std::move(transfer));
    waiting_.erase(waiting_.begin());
  }
}

void InnerTraffic::fail(Waiting& transfer, const Error& reason) {
  completions_.push([done = std::move(transfer.done), reason] { done(reason); });
}

void InnerTraffic::start(TransferId id, std::uint16_t slot, Waiting transfer) {
  started_->emplace(id, slot);
  channels_.send(slot, id, transfer.source,
                 [started = started_, id, done = std::move(transfer.done)](const Failure& failure) {
                   started->erase(id);
                   done(failure);
                 });
  link_.send(FrameType::kInner, transfer.outer_slot,
             WireWriter().put(InnerTransfer{id, slot}).append(transfer.note).bytes());
}

void InnerTraffic::revoke(TransferId id) {
  if (const auto node = waiting_.extract(id); !node.empty()) return fail(node.mapped(), revoked());
  if (const auto node = started_->extract(id); !node.empty()) channels_.revoke(node.mapped(), id);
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
  channels_.recv(static_cast<std::uint16_t>(transfer.channel), transfer.id, target, std::move(done));
}

void InnerTraffic::discard(InnerTransfer transfer) {
  channels_.discard(static_cast<std::uint16_t>(transfer.channel), transfer.id);
}

void InnerTraffic::abort(const Error& reason) {
  for (auto& [id, transfer] : std::exchange(waiting_, {})) fail(transfer, reason);
}

}  // namespace tensorway::detail
