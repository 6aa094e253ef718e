#include "pipe/receiver.h"

#include <cstring>

#include "pipe/borrowed_buffers.h"
#include "pipe/small_array.h"

namespace tensorway::detail {
namespace {

/// Credit is saved up until there is this much, so that a small message costs no frame in return.
constexpr CreditUse kCreditBatch{256, kInlineCredit / 8, kInlineCredit / 8};

/// Finding a buffer's transfer is a linear search.
constexpr std::size_t kMaxDevicePairs = 1024;

}  // namespace

void Incoming::copy_inline(std::span<const Buffer> targets) const {
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    if (inline_data[i] != nullptr && buffers[i].size > 0)
      std::memcpy(targets[i].data, inline_data[i], buffers[i].size);
  }
}

/// Its transfers may outlast its result and the pipe, but the receiver exists for as long as `on_result` is
/// set.
struct Receiver::Message : Incoming {
  struct Transfer : MessageTransfer {
    /// Set once the sender has started it.
    ChannelSlot* slot = nullptr;
  };

  explicit Message(Engine& engine) : targets(engine) {}

  /// For a message that has succeeded or failed.
  void release_if_idle() {
    if (moving > 0) return;
    if (!targets.note_writes() && !failure) failure = storage_moved();
    targets.release();
  }

  /// What `Incoming` refers to. The frame is in the link's former input buffer, or else it is copied.
  Vector<std::byte> taken_frame;
  SmallArray<std::byte, 256> copied_frame;
  SmallArray<BufferInfo, 4> infos;
  SmallArray<const std::byte*, 4> addresses;
  CreditUse use;
  bool credit_at_once = false;

  Vector<Transfer> transfers;
  /// How many of them the sender has yet to start, the channels are receiving, and have succeeded.
  std::size_t unstarted = 0;
  std::size_t moving = 0;
  std::size_t succeeded = 0;
  Task on_started;

  BorrowedBuffers targets;
  Completion on_result;
  List<MessagePtr>::iterator place;
  /// Why it will not be received: it was discarded, stopped or cancelled, or a part of it has failed.
  Failure failure;
  bool stopped = false;
};

void Receiver::use_credit(Traffic traffic, const CreditUse& use) {
  CreditUse& queued = queued_[static_cast<std::size_t>(traffic)];
  // A sender looks for room before a message, whatever its size.
  if (queued.messages >= pipe_.limits.queued_messages)
    throw InvalidMessage("it sends more than it has credit for (max_queued_messages)");
  if (queued.bytes >= pipe_.limits.queued_bytes)
    throw InvalidMessage("it sends more than it has credit for (max_queued_bytes)");
  if (queued.inline_bytes + use.inline_bytes > kInlineCredit)
    throw InvalidMessage("it sends more than it has credit for (4 MiB of inline buffers)");
  // Credit does not bound unstarted transfers: they outlive it if their message is discarded.
  if (unstarted_.size() >= 4 * pipe_.limits.queued_messages)
    throw InvalidMessage("it announces transfers and does not start them (max_queued_messages)");
  queued += use;
}

std::shared_ptr<Incoming> Receiver::on_message(Bytes body) {
  const auto header = WireReader(body).get<MessageHeader>();
  if (header.metadata_bytes > kMaxMetadataBytes || header.traffic > Traffic::kReply)
    throw InvalidMessage("a descriptor is over the protocol's limits");
  if (header.buffer_count > pipe_.limits.buffers)
    pipe_.limits.refusal(header.metadata_bytes, header.buffer_count, "this end").raise();

  auto message = make_pooled<Message>(pipe_.engine);
  message->taken_frame = pipe_.link.take_input(body);
  if (message->taken_frame.empty()) {
    const std::span<std::byte> copy = message->copied_frame.allocate(body.size());
    std::memcpy(copy.data(), body.data(), body.size());
    body = copy;
  }
  WireReader reader(body.subspan(sizeof header));
  WireReader entries(reader.take(header.buffer_count * sizeof(BufferEntry)));
  message->metadata = reader.take(header.metadata_bytes);
  message->lane = header.lane;
  message->traffic = header.traffic;
  message->credit_at_once = header.credit_at_once != 0;
  message->use = {1, body.size(), reader.rest().size()};
  use_credit(header.traffic, message->use);
  const std::span<BufferInfo> infos = message->infos.allocate(header.buffer_count);
  const std::span<const std::byte*> addresses = message->addresses.allocate(header.buffer_count);
  message->buffers = infos;
  message->inline_data = addresses;
  for (std::uint32_t i = 0; i < header.buffer_count; ++i) {
    const auto entry = entries.get<BufferEntry>();
    const bool is_inline = entry.is_inline != 0;
    const bool well_formed = is_inline
                                 ? entry.size == 0 || (entry.source.is_cpu() && entry.target.is_cpu())
                                 : entry.size > 0 && entry.size <= kMaxMessageBytes - message->bulk_bytes;
    if (!well_formed || std::max(entry.source.type, entry.target.type) > DeviceType::kCuda)
      throw InvalidMessage("a descriptor has a malformed buffer");
    infos[i] = {entry.size, entry.source, entry.target};
    addresses[i] = is_inline ? reader.take(entry.size).data() : nullptr;
    if (is_inline) continue;
    message->bulk_bytes += entry.size;
    transfer_for(message->transfers, entry.source, entry.target);
    if (message->transfers.size() > kMaxDevicePairs)
      throw InvalidMessage("a descriptor has too many devices");
  }
  if (!reader.rest().empty()) throw InvalidMessage("a descriptor is longer than its contents");

  ++pipe_.metrics.messages_received;
  pipe_.metrics.bytes_received += header.metadata_bytes + message->use.inline_bytes + message->bulk_bytes;
  message->unstarted = message->transfers.size();
  for (MessageTransfer& transfer : message->transfers) {
    transfer.id = next_transfer_++;
    unstarted_.emplace(transfer.id, Unstarted{message, transfer.source, transfer.target});
  }
  return message;
}

void Receiver::on_start_or_cancel(const FrameHeader& header, Bytes body) {
  WireReader reader(body);
  const auto id = reader.get<TransferId>();
  const auto found = unstarted_.find(id);
  if (found == unstarted_.end()) throw InvalidMessage("a frame concerns a transfer that was not announced");
  const auto [message, source, target] = found->second;
  const bool starts = header.type == FrameType::kStart;
  // These may throw, and come first: `abort` finishes only the transfers that are still listed.
  ChannelSlot* const slot = starts ? &channels_.receiving_slot(header.slot, source, target) : nullptr;
  const std::string reason = starts ? "" : reader.get_text();
  unstarted_.erase(found);
  if (!message) return starts ? slot->discard(id) : void();
  pipe_.engine.dispose(message);
  message->transfers[id - message->transfers.front().id].slot = slot;
  starts ? advance(message)
         : fail(message, reason.empty() ? revoked() : InvalidArgument("the sender gave up: " + reason));
  count_started(*message);
}

void Receiver::when_started(Incoming& incoming, Task then) {
  auto& message = static_cast<Message&>(incoming);
  if (message.unstarted == 0) return then();
  message.on_started = std::move(then);
}

void Receiver::count_started(Message& message) {
  if (--message.unstarted > 0 || !message.on_started) return;
  Task then = std::move(message.on_started);
  then();
  pipe_.engine.defer([then = std::move(then)] {});
}

Future<void> Receiver::receive(const std::shared_ptr<Incoming>& incoming, std::span<const Buffer> targets,
                               const std::shared_ptr<StreamEvents>& stream_events, Completion on_result) {
  const auto message = std::static_pointer_cast<Message>(incoming);
  if (message->bulk_bytes == 0 || pipe_.closed || message->failure) {
    on_result(message->bulk_bytes == 0 ? std::nullopt : pipe_.closed ? pipe_.closed : message->failure);
    return pipe_.context->ready();
  }
  for (std::size_t i = 0; i < targets.size(); ++i) {
    if (message->inline_data[i] != nullptr) continue;
    const BufferInfo& info = message->buffers[i];
    transfer_for(message->transfers, info.source, info.target)
        .ranges.push_back({targets[i].bytes().data(), info.size, info.target, info.source});
    message->targets.add(targets[i]);
  }
  message->place = pending_.insert(pending_.end(), message);
  message->on_result = std::move(on_result);
  if (stream_events) {
    message->targets.wait_for_streams(stream_events, [this, message](const Failure& failure) {
      message->targets.stop_waiting();
      if (message->on_result) failure ? fail(message, *failure) : advance(message);
    });
  }
  advance(message);
  return message->targets.start();
}

void Receiver::advance(const MessagePtr& message) {
  if (pipe_.closed || (!message->on_result && !message->failure)) return;
  for (Message::Transfer& transfer : message->transfers) {
    if (transfer.slot == nullptr || message->targets.waits_for(transfer.target)) continue;
    if (std::exchange(transfer.handed_over, true)) continue;
    if (message->failure) {
      transfer.slot->discard(transfer.id);
      continue;
    }
    ++message->moving;
    transfer.slot->recv(transfer.id, transfer.ranges, [this, message](const Failure& failure) {
      --message->moving;
      if (message->failure) return message->release_if_idle();
      if (failure) return fail(message, *failure);
      if (++message->succeeded == message->transfers.size()) finish(*message);
    });
  }
}

void Receiver::fail(const MessagePtr& message, const Error& reason) {
  if (message->failure) return;
  message->failure = reason;
  message->targets.stop_waiting();
  advance(message);
  if (message->on_result) finish(*message);
}

void Receiver::finish(Message& message) {
  message.release_if_idle();
  pipe_.engine.dispose(std::move(*message.place));
  pending_.erase(message.place);
  std::exchange(message.on_result, {})(message.failure);
}

void Receiver::discard(const std::shared_ptr<Incoming>& incoming) {
  if (incoming->bulk_bytes == 0) return;
  const auto message = std::static_pointer_cast<Message>(incoming);
  if (message->on_started) pipe_.engine.defer([then = std::move(message->on_started)] {});
  for (const MessageTransfer& transfer : message->transfers) {
    if (const auto found = unstarted_.find(transfer.id); found != unstarted_.end())
      found->second.message.reset();
  }
  fail(message, Cancelled("the message was discarded"));
}

void Receiver::stop(const std::shared_ptr<Incoming>& incoming, const Error& reason) {
  const auto message = std::static_pointer_cast<Message>(incoming);
  if (pipe_.closed || std::exchange(message->stopped, true)) return;
  fail(message, reason);
  for (const Message::Transfer& transfer : message->transfers) {
    if (transfer.slot != nullptr) transfer.slot->stop_receiving(transfer.id);
  }
}

void Receiver::return_credit(const Incoming& incoming) {
  if (pipe_.closed) return;
  const auto& message = static_cast<const Message&>(incoming);
  const auto traffic = static_cast<std::size_t>(message.traffic);
  queued_[traffic] -= message.use;
  owed_[traffic] += message.use;
  if (!message.credit_at_once && owed_[traffic].within(kCreditBatch)) return;
  pipe_.link.send(FrameType::kCredit, 0, bytes_of(owed_));
  owed_ = {};
}

void Receiver::abort(const Error& reason) {
  while (!pending_.empty()) fail(MessagePtr(pending_.front()), reason);
  while (!unstarted_.empty()) {
    MessagePtr message = std::move(unstarted_.extract(unstarted_.begin()).mapped().message);
    if (message) count_started(*message);
    pipe_.engine.dispose(std::move(message));
  }
}

}  // namespace tensorway::detail
