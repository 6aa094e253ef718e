#include "pipe/sender.h"

#include <fmt/format.h>

#include <algorithm>

#include "pipe/borrowed_buffers.h"
#include "pipe/small_array.h"

namespace tensorway::detail {

/// A message that was not over when `send` returned. Its transfers may outlast its result and the pipe, but
/// the sender exists for as long as the result is pending.
struct Sender::Outgoing {
  explicit Outgoing(Engine& engine) : result(engine), buffers(engine) {}

  Promise<void> result;
  Failure failure;
  Callback<void(const Error&)> on_failure;
  Engine::TimerId deadline;
  List<OutgoingPtr>::iterator place;

  /// The frame of a message that was sent before the pipe opened, and what it counts for.
  Vector<std::byte> early_frame;
  CreditUse early_use;
  /// `FrameLink::queued` after its frame; 0 until it is announced.
  std::uint64_t frame_end = 0;
  bool flushed = false;

  BorrowedBuffers buffers;
  Vector<MessageTransfer> transfers;
  /// How many of them the channels have, and how many have succeeded.
  std::size_t moving = 0;
  std::size_t succeeded = 0;
};

void Sender::open() {
  open_ = true;
  Vector<std::pair<OutgoingPtr, Error>> refused;
  for (const OutgoingPtr& message : std::exchange(early_, {})) {
    pipe_.engine.dispose(message);
    const Vector<std::byte> frame = std::move(message->early_frame);
    const auto header = WireReader(frame).get<MessageHeader>();
    if (const Failure refusal = peer_limits_.check(header.metadata_bytes, header.buffer_count, pipe_.label)) {
      uncredited_[static_cast<std::size_t>(header.traffic)] -= message->early_use;
      refused.emplace_back(message, *refusal);
      continue;
    }
    pipe_.link.send(FrameType::kMessage, 0, frame);
    on_announced(message);
  }
  // Last, because whoever hears of a failure may send, and must not overtake.
  for (const auto& [message, reason] : refused) finish(message, reason);
  wake_room_waiters();
}

bool Sender::filled(Traffic traffic, std::uint64_t divisor) const {
  const CreditUse& queued = uncredited_[static_cast<std::size_t>(traffic)];
  return queued.messages * divisor >=
             std::min<std::uint64_t>(pipe_.config.max_queued_messages, peer_limits_.queued_messages) ||
         queued.bytes * divisor >=
             std::min<std::uint64_t>(pipe_.config.max_queued_bytes, peer_limits_.queued_bytes);
}

Future<void> Sender::room(Timeout timeout, bool holds_a_thread) {
  if (pipe_.closed || !filled(Traffic::kOrdinary)) return {};
  if (holds_a_thread && pipe_.engine.on_own_thread()) {
    // Waiting here could hold up the very handlers that would make room.
    const Overloaded full(fmt::format(
        "the queue to {} is full (max_queued_messages, max_queued_bytes); try again later", pipe_.label));
    return Promise<void>::failed(pipe_.engine, full);
  }
  return room_waiters_.join(timeout, [this] {
    return fmt::format("timed out waiting for room in the queue to {}; nothing was sent", pipe_.label);
  });
}

void Sender::wake_room_waiters() {
  if (!pipe_.closed && filled(Traffic::kOrdinary)) return;
  while (!room_waiters_.empty()) room_waiters_.take_first().succeed();
}

Operation<void> Sender::send(const Envelope& envelope, Timeout timeout,
                             Callback<void(const Error&)> on_failure) {
  const Future<void>& ready = pipe_.context->ready();
  const std::size_t count = envelope.buffers.size();
  Failure refused =
      pipe_.closed ? pipe_.closed : pipe_.limits.check(envelope.metadata.size(), count, "this end");
  if (!refused && open_) refused = peer_limits_.check(envelope.metadata.size(), count, pipe_.label);
  if (refused) {
    if (on_failure) on_failure(*refused);
    return {Promise<void>::failed(pipe_.engine, *refused), ready};
  }

  const std::size_t credit =
      kInlineCredit - uncredited_[static_cast<std::size_t>(envelope.traffic)].inline_bytes;
  const std::size_t frame_limit = std::min(pipe_.limits.frame_bytes, peer_limits_.frame_bytes);
  const std::size_t bare_frame = Limits::frame_for(envelope.metadata.size(), count);
  const std::size_t max_inline =
      std::min({credit, kMaxInlineBytes, frame_limit - std::min(frame_limit, bare_frame)});
  std::size_t inline_bytes = 0;
  SmallArray<BufferEntry, 4> room_for_entries;
  const std::span<BufferEntry> entries = room_for_entries.allocate(count);
  OutgoingPtr message = open_ ? nullptr : make_pooled<Outgoing>(pipe_.engine);
  pipe_.metrics.bytes_sent += envelope.metadata.size();
  ++pipe_.metrics.messages_sent;
  for (std::size_t i = 0; i < count; ++i) {
    const Buffer& buffer = envelope.buffers[i];
    pipe_.metrics.bytes_sent += buffer.size;
    const Device target = buffer.target.value_or(buffer.device);
    const bool fits = buffer.device.is_cpu() && target.is_cpu() && buffer.size <= max_inline - inline_bytes;
    entries[i] = {buffer.size, buffer.device, target, fits || buffer.size == 0};
    if (entries[i].is_inline != 0) {
      inline_bytes += buffer.size;
      continue;
    }
    if (!message) message = make_pooled<Outgoing>(pipe_.engine);
    transfer_for(message->transfers, buffer.device, target)
        .ranges.push_back({buffer.bytes().data(), buffer.size, buffer.device, target});
    message->buffers.add(buffer);
  }

  // The frames that start the transfers share one write with the message's own.
  std::optional<FrameLink::CoalescedWrite> one_write;
  if (message) one_write.emplace(pipe_.link);
  announce(envelope, entries, inline_bytes, message.get());
  if (!message && pipe_.link.flushed() == pipe_.link.queued()) return {ready, ready};

  if (!message) message = make_pooled<Outgoing>(pipe_.engine);
  Operation<void> operation{message->result.future(),
                            message->transfers.empty() ? ready : message->buffers.start()};
  message->on_failure = std::move(on_failure);
  message->place = pending_.insert(pending_.end(), message);
  if (timeout) {
    message->deadline =
        pipe_.engine.start_timer(*timeout, [this, place = message->place] { time_out(OutgoingPtr(*place)); });
  }
  if (envelope.stream_events) {
    message->buffers.wait_for_streams(envelope.stream_events, [this, message](const Failure& failure) {
      message->buffers.stop_waiting();
      if (message->result.pending()) failure ? finish(message, failure) : start_transfers(message);
    });
  }
  open_ ? on_announced(message) : early_.push_back(message);
  one_write.reset();
  on_flushed();
  return operation;
}

void Sender::announce(const Envelope& envelope, std::span<const BufferEntry> entries,
                      std::size_t inline_bytes, Outgoing* message) {
  const CreditUse use{1,
                      sizeof(MessageHeader) + entries.size_bytes() + envelope.metadata.size() + inline_bytes,
                      inline_bytes};
  uncredited_[static_cast<std::size_t>(envelope.traffic)] += use;
  const MessageHeader header{.metadata_bytes = static_cast<std::uint32_t>(envelope.metadata.size()),
                             .buffer_count = static_cast<std::uint32_t>(entries.size()),
                             .lane = envelope.lane,
                             .traffic = envelope.traffic,
                             .credit_at_once = filled(envelope.traffic, 2)};

  SmallArray<iovec, 8> room_for_pieces;
  std::span<iovec> pieces = room_for_pieces.allocate(4 + entries.size());
  std::size_t count = 0;
  for (const Bytes piece : {Bytes(), bytes_of(header), std::as_bytes(entries), envelope.metadata})
    pieces[count++] = piece_of(piece);
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (entries[i].is_inline != 0 && entries[i].size > 0)
      pieces[count++] = piece_of(envelope.buffers[i].bytes());
  }
  pieces = pieces.first(count);
  if (open_) return pipe_.link.send_pieces(FrameType::kMessage, 0, pieces);
  message->early_use = use;
  message->early_frame.resize(use.bytes);
  std::byte* end = message->early_frame.data();
  for (const iovec& piece : pieces)
    end = std::copy_n(static_cast<const std::byte*>(piece.iov_base), piece.iov_len, end);
}

void Sender::on_announced(const OutgoingPtr& message) {
  message->frame_end = pipe_.link.queued();
  unflushed_.push_back(message);
  for (MessageTransfer& transfer : message->transfers) transfer.id = next_transfer_++;
  start_transfers(message);
}

void Sender::start_transfers(const OutgoingPtr& message) {
  if (message->frame_end == 0) return;
  for (MessageTransfer& transfer : message->transfers) {
    if (message->buffers.waits_for(transfer.source) || std::exchange(transfer.handed_over, true)) continue;
    if (message->failure) {
      channels_.cancel(transfer.id, *message->failure);
      continue;
    }
    ++message->moving;
    channels_.send(transfer.id, transfer.ranges, [this, message](const Failure& failure) {
      --message->moving;
      const bool all_sent = !failure && ++message->succeeded == message->transfers.size();
      if (all_sent || (message->failure && message->moving == 0)) message->buffers.release();
      if (message->result.pending() && (failure || (all_sent && message->flushed))) finish(message, failure);
    });
  }
}

void Sender::expire(const Future<void>& sent) {
  const auto found = std::ranges::find_if(pending_, [&](const OutgoingPtr& message) {
    return FutureAccess::same(message->result.future(), sent);
  });
  if (found != pending_.end()) time_out(OutgoingPtr(*found));
}

void Sender::time_out(const OutgoingPtr& message) {
  // Revoke first, so that bytes which change after the result are never delivered as a success.
  for (const MessageTransfer& transfer : message->transfers) {
    if (transfer.handed_over) channels_.revoke(transfer.id);
  }
  finish(message,
         TimedOut(fmt::format("timed out sending to {}; the message may still arrive", pipe_.label)));
}

void Sender::finish(const OutgoingPtr& message, const Failure& failure) {
  if (!message->result.pending()) return;
  pipe_.engine.cancel_timer(message->deadline);
  pipe_.engine.dispose(message);
  pending_.erase(message->place);
  message->result.settle(message->failure = failure);
  if (!failure) return;
  message->buffers.stop_waiting();
  start_transfers(message);
  if (message->moving == 0) message->buffers.release();
  if (message->on_failure) message->on_failure(*failure);
}

void Sender::on_flushed() {
  while (!unflushed_.empty() && unflushed_.front()->frame_end <= pipe_.link.flushed()) {
    OutgoingPtr message = std::move(unflushed_.front());
    unflushed_.pop_front();
    message->flushed = true;
    if (message->succeeded == message->transfers.size()) finish(message, std::nullopt);
    pipe_.engine.dispose(std::move(message));
  }
}

void Sender::on_credit(Bytes body) {
  WireReader reader(body);
  for (CreditUse& uncredited : uncredited_) {
    const auto credit = reader.get<CreditUse>();
    if (!credit.within(uncredited)) throw InvalidMessage("it returned more credit than it was owed");
    uncredited -= credit;
  }
  wake_room_waiters();
}

void Sender::abort(const Error& reason) {
  wake_room_waiters();
  while (!pending_.empty()) finish(OutgoingPtr(pending_.front()), reason);
  pipe_.engine.defer([unflushed = std::exchange(unflushed_, {}), early = std::exchange(early_, {})] {});
}

}  // namespace tensorway::detail
