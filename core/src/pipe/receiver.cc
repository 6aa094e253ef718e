#include "pipe/receiver.h"

#include <cstring>

#include "pipe/holding.h"
#include "tensorway/detail/landing.h"

namespace tensorway::detail {
namespace {

/// Credit is saved up until there is this much, so that a small message costs no frame in return.
constexpr Charge kCreditBatch{256, kInlineCredit / 8, kInlineCredit / 8};

/// Finding a buffer's transfer is a linear search.
constexpr std::size_t kMostDevicePairs = 1024;

}  // namespace

void Incoming::copy_inline(std::span<const Buffer> targets) const {
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (inline_data[i] != nullptr && buffers[i].size > 0)
      std::memcpy(targets[i].data, inline_data[i], buffers[i].size);
  }
}

struct Receiver::Part : TransferGroup {
  TransferId id = 0;
  /// One of these is set once the sender has spoken.
  std::optional<std::uint16_t> slot;
  Failure cancelled;
  bool dealt_with = false;
};

/// Its transfers may outlast its result, and the pipe.
struct Receiver::Arrival : Incoming {
  enum class Fate { kUndecided, kReceived, kDiscarded };

  explicit Arrival(Engine& owner) : engine(owner) {}

  void finish(const Failure& failure) {
    if (!on_result) return;
    const Completion report = std::move(on_result);
    // A message has a result by the time its pipe is closed, so the receiver is still there.
    engine.dispose(std::move(*place));
    receiver->pending_.erase(place);
    report(failure);
  }

  void finish_part(Failure failure) {
    if (--unfinished == 0) {
      if (!loaned.note_writes() && !failure) failure = storage_moved();
      loaned.release(engine);
    }
    if (failure || unfinished == 0) finish(failure);
  }

  Engine& engine;
  Vector<std::byte> frame;
  Charge charge;
  bool credit_at_once = false;
  Vector<Part> parts;

  Fate fate = Fate::kUndecided;
  Receiver* receiver = nullptr;
  List<std::shared_ptr<Arrival>>::iterator place;
  Completion on_result;
  std::size_t unfinished = 0;
  Loaned loaned;
  Hold hold;
  List<std::shared_ptr<Arrival>>::iterator held_place;
  Failure device_failure;
  /// Why it is no longer wanted.
  Failure stopped;
  std::size_t unstarted = 0;
  Task on_started;
};

void Receiver::charge(Traffic traffic, const Charge& charge) {
  Charge& queued = queued_[static_cast<std::size_t>(traffic)];
  // A sender looks for room before a message, whatever its size.
  if (queued.messages >= limits_.queued_messages)
    throw InvalidMessage("it sends more than it has credit for (max_queued_messages)");
  if (queued.bytes >= limits_.queued_bytes)
    throw InvalidMessage("it sends more than it has credit for (max_queued_bytes)");
  if (queued.inline_bytes + charge.inline_bytes > kInlineCredit)
    throw InvalidMessage("it sends more than it has credit for (4 MiB of inline buffers)");
  // These outlive their credit if their message is discarded.
  if (unstarted_.size() >= 4 * limits_.queued_messages)
    throw InvalidMessage("it announces transfers and does not start them (max_queued_messages)");
  queued += charge;
}

std::shared_ptr<Incoming> Receiver::on_message(Bytes body) {
  const auto header = WireReader(body).get<MessageHeader>();
  if (header.metadata_bytes > kMaxMetadataBytes || header.traffic > Traffic::kReply)
    throw InvalidMessage("a descriptor is over the protocol's limits");
  if (header.buffer_count > limits_.buffers)
    limits_.refusal(header.metadata_bytes, header.buffer_count, "this end").raise();

  auto message = make_pooled<Arrival>(engine_);
  message->frame.resize(body.size());
  std::memcpy(message->frame.data(), body.data(), body.size());
  WireReader reader(Bytes(message->frame).subspan(sizeof header));
  WireReader entries(reader.take(header.buffer_count * sizeof(BufferEntry)));
  message->metadata = reader.take(header.metadata_bytes);
  message->lane = header.lane;
  message->traffic = header.traffic;
  message->credit_at_once = header.credit_at_once != 0;
  message->charge = {1, body.size(), reader.rest().size()};
  charge(header.traffic, message->charge);
  message->buffers.reserve(header.buffer_count);
  message->inline_data.reserve(header.buffer_count);
  for (std::uint32_t i = 0; i < header.buffer_count; ++i) {
    const auto entry = entries.get<BufferEntry>();
    const bool is_inline = entry.is_inline != 0;
    const bool well_formed = is_inline
                                 ? entry.size == 0 || (entry.source.is_cpu() && entry.target.is_cpu())
                                 : entry.size > 0 && entry.size <= kMaxMessageBytes - message->bulk_bytes;
    if (!well_formed || std::max(entry.source.type, entry.target.type) > DeviceType::kCuda) {
      throw InvalidMessage("a descriptor has a malformed buffer");
    }
    message->buffers.push_back({entry.size, entry.source, entry.target});
    message->inline_data.push_back(is_inline ? reader.take(entry.size).data() : nullptr);
    if (is_inline) continue;
    message->bulk_bytes += entry.size;
    group_for(message->parts, entry.source, entry.target);
    if (message->parts.size() > kMostDevicePairs) throw InvalidMessage("a descriptor has too many devices");
  }
  if (!reader.rest().empty()) throw InvalidMessage("a descriptor is longer than its contents");

  message->unstarted = message->parts.size();
  for (Part& part : message->parts) {
    part.id = next_transfer_++;
    unstarted_.emplace(part.id, message);
  }
  return message;
}

std::pair<std::shared_ptr<Receiver::Arrival>, Receiver::Part*> Receiver::take_unstarted(TransferId id) {
  const auto node = unstarted_.extract(id);
  if (node.empty()) throw InvalidMessage("a frame concerns a transfer that was not announced");
  engine_.dispose(node.mapped());
  Vector<Part>& parts = node.mapped()->parts;
  return {node.mapped(), &parts[id - parts.front().id]};
}

void Receiver::on_start(std::uint16_t slot, Bytes body) {
  const auto id = WireReader(body).get<TransferId>();
  // Checked first: a transfer that stays on the list is one that `abort` will finish.
  if (const auto found = unstarted_.find(id); found != unstarted_.end()) {
    const Part& part = found->second->parts[id - found->second->parts.front().id];
    channels_.check_receiving(slot, part.source, part.target);
  }
  const auto [message, part] = take_unstarted(id);
  part->slot = slot;
  on_settled(message, *part);
}

void Receiver::on_cancel(Bytes body) {
  WireReader reader(body);
  const auto id = reader.get<TransferId>();
  const std::string reason = reader.get_text();
  const auto [message, part] = take_unstarted(id);
  part->cancelled = reason.empty() ? revoked() : InvalidArgument("the sender gave up: " + reason);
  on_settled(message, *part);
}

void Receiver::when_started(Incoming& incoming, Task then) {
  auto& message = static_cast<Arrival&>(incoming);
  if (message.unstarted == 0) return then();
  message.on_started = std::move(then);
}

void Receiver::on_settled(const std::shared_ptr<Arrival>& message, Part& part) {
  advance(message, part);
  if (--message->unstarted > 0 || !message->on_started) return;
  Task then = std::move(message->on_started);
  then();
  engine_.defer([then = std::move(then)] {});
}

void Receiver::advance(const std::shared_ptr<Arrival>& message, Part& part) {
  if (message->fate == Arrival::Fate::kUndecided || (!part.slot && !part.cancelled)) return;
  const Failure& failure = part.cancelled ? part.cancelled : closed_;
  if (!failure && message->hold.active() && !part.target.is_cpu()) return;
  if (std::exchange(part.dealt_with, true)) return;
  if (message->fate == Arrival::Fate::kDiscarded || message->stopped) {
    if (!failure) channels_.discard(*part.slot, part.id);
    return;
  }
  if (failure) return message->finish_part(failure);
  if (message->device_failure) {
    channels_.discard(*part.slot, part.id);
    return message->finish_part(message->device_failure);
  }
  channels_.recv(*part.slot, part.id, part.ranges,
                 [message](const Failure& outcome) { message->finish_part(outcome); });
}

void Receiver::let_go(Arrival& held) {
  const std::shared_ptr<Arrival> message = std::move(*held.held_place);
  held_.erase(held.held_place);
  held.hold.end(engine_);
  engine_.dispose(message);
  for (Part& part : held.parts) advance(message, part);
}

Future<void> Receiver::receive(const std::shared_ptr<Incoming>& incoming, std::span<const Buffer> targets,
                               const std::shared_ptr<Marks>& marks, Completion on_result) {
  if (incoming->bulk_bytes == 0 || closed_) {
    on_result(incoming->bulk_bytes == 0 ? std::nullopt : closed_);
    return context_.ready();
  }
  const auto message = std::static_pointer_cast<Arrival>(incoming);
  if (message->stopped) {
    discard(message);
    on_result(message->stopped);
    return context_.ready();
  }
  for (std::size_t i = 0; i < targets.size(); ++i) {
    if (message->inline_data[i] != nullptr) continue;
    const Buffer& target = targets[i];
    group_for(message->parts, message->buffers[i].source, message->buffers[i].target)
        .ranges.push_back({target.bytes().data(), target.size, target.device, message->buffers[i].source});
    message->loaned.keep(target);
  }
  message->fate = Arrival::Fate::kReceived;
  message->receiver = this;
  message->place = pending_.insert(pending_.end(), message);
  message->on_result = std::move(on_result);
  message->unfinished = message->parts.size();
  Future<void> released = message->loaned.start(engine_);
  if (marks) {
    message->held_place = held_.insert(held_.end(), message);
    message->hold.begin(engine_, marks, [this, &message = *message](const Failure& failure) {
      message.device_failure = failure;
      let_go(message);
    });
  }
  for (Part& part : message->parts) advance(message, part);
  return released;
}

void Receiver::discard(const std::shared_ptr<Incoming>& incoming) {
  const auto message = std::static_pointer_cast<Arrival>(incoming);
  message->fate = Arrival::Fate::kDiscarded;
  if (message->on_started) engine_.defer([then = std::move(message->on_started)] {});
  for (Part& part : message->parts) {
    const auto waiting = unstarted_.find(part.id);
    if (waiting == unstarted_.end()) continue;
    // The credit for the frame goes back, so a sender that never starts must not keep it in memory.
    waiting->second = make_pooled<Arrival>(engine_);
    waiting->second->fate = Arrival::Fate::kDiscarded;
    waiting->second->parts.push_back(part);
    waiting->second->unstarted = 1;
  }
  for (Part& part : message->parts) advance(message, part);
}

void Receiver::stop(const std::shared_ptr<Incoming>& incoming, const Error& reason) {
  const auto message = std::static_pointer_cast<Arrival>(incoming);
  if (closed_ || std::exchange(message->stopped, reason) || message->fate != Arrival::Fate::kReceived) return;
  message->finish(reason);
  for (const Part& part : message->parts) {
    if (!part.dealt_with) message->finish_part(reason);
  }
  if (message->hold.active()) let_go(*message);
  for (const Part& part : message->parts) {
    if (part.slot) channels_.stop_receiving(*part.slot, part.id);
  }
}

void Receiver::return_credit(const Incoming& incoming) {
  if (closed_) return;
  const auto& message = static_cast<const Arrival&>(incoming);
  const auto traffic = static_cast<std::size_t>(message.traffic);
  queued_[traffic] -= message.charge;
  owed_[traffic] += message.charge;
  if (!message.credit_at_once && owed_[traffic].within(kCreditBatch)) return;
  link_.send(FrameType::kCredit, 0, bytes_of(owed_));
  owed_ = {};
}

void Receiver::abort(const Error& reason) {
  closed_ = reason;
  while (!pending_.empty()) pending_.front()->finish(reason);
  while (!held_.empty()) let_go(*held_.front());
  while (!unstarted_.empty()) {
    const auto [message, part] = take_unstarted(unstarted_.begin()->first);
    part->cancelled = reason;
    on_settled(message, *part);
  }
}

}  // namespace tensorway::detail
