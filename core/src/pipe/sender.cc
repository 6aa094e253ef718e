#include "pipe/sender.h"

#include <fmt/format.h>

#include <algorithm>

#include "pipe/holding.h"

namespace tensorway::detail {
namespace {

Device target_of(const Buffer& buffer) { return buffer.target.value_or(buffer.device); }

}  // namespace

void Envelope::check() const {
  if (metadata.size() > kMaxMetadataBytes) {
    throw InvalidMessage(fmt::format("metadata of {} bytes is over the limit of {}; send it as a buffer",
                                     metadata.size(), kMaxMetadataBytes));
  }
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = buffers[i];
    if (buffer.data == nullptr && buffer.size > 0) {
      throw InvalidArgument(fmt::format("buffer {} has {} bytes but no memory", i, buffer.size));
    }
    if (std::max(buffer.device.type, target_of(buffer).type) > DeviceType::kCuda) {
      throw InvalidArgument(fmt::format("buffer {} has an unknown type of device", i));
    }
    if (buffer.size > kMaxMessageBytes - total) throw InvalidMessage("a message is over the limit of 64 TiB");
    total += buffer.size;
  }
}

void Envelope::check_limits(const Config& config) const {
  const Limits own = Limits::of(config);
  if (!own.admit(metadata.size(), buffers.size()))
    own.refusal(metadata.size(), buffers.size(), "this end").raise();
}

/// A message that was not over when `send` returned. Its transfers may outlast its result, and the pipe.
struct Sender::Outgoing {
  struct Group : TransferGroup {
    TransferId id = 0;
    /// While a channel has the transfer.
    std::optional<std::uint16_t> slot;
    /// The reason to give, if it was cancelled before its message was announced.
    std::optional<std::string> cancelled_early;
  };

  explicit Outgoing(Engine& owner) : engine(owner) {}

  void finish(const Failure& failure) {
    if (!result.pending()) return;
    engine.cancel_timer(deadline);
    result.settle(failure);
    // A message has a result by the time its pipe is closed, so the sender is still there.
    engine.dispose(std::move(*place));
    sender->pending_.erase(place);
    if (failure && on_failure) on_failure(*failure);
  }

  void finish_transfer(std::size_t group, const Failure& failure) {
    groups[group].slot.reset();
    if (--transfers == 0) loaned.release(engine);
    if (!timed_out && (failure || (transfers == 0 && flushed))) finish(failure);
  }

  Engine& engine;
  Sender* sender = nullptr;
  List<std::shared_ptr<Outgoing>>::iterator place;
  Promise<void> result;
  Callback<void(const Error&)> on_failure;
  Engine::TimerId deadline;
  std::uint64_t frame_end = 0;
  bool announced = false;
  bool flushed = false;
  bool timed_out = false;
  Vector<Group> groups;
  std::size_t transfers = 0;
  Loaned loaned;
  Hold hold;
  List<std::shared_ptr<Outgoing>>::iterator held_place;
  /// Why its transfers must not start: a device has failed, or the peer would not accept it.
  Failure doomed;
};

void Sender::open(const Limits& peer) {
  peer_ = peer;
  open_ = true;
  Vector<std::shared_ptr<Outgoing>> refused;
  for (Early& early : std::exchange(early_, {})) {
    engine_.dispose(early.message);
    if (peer_.admit(early.header.metadata_bytes, early.header.buffer_count)) {
      link_.send(FrameType::kMessage, 0, early.frame);
      on_announced(early.message);
      continue;
    }
    uncredited_[static_cast<std::size_t>(early.header.traffic)] -= early.charge;
    early.message->doomed = peer_.refusal(early.header.metadata_bytes, early.header.buffer_count, label_);
    refused.push_back(early.message);
  }
  // Last, because whoever hears of a failure may send, and must not overtake.
  for (const std::shared_ptr<Outgoing>& message : refused) {
    if (message->hold.active()) let_go(*message);
    message->finish(message->doomed);
  }
  if (!full()) wake_room_waiters();
}

bool Sender::filled(Traffic traffic, std::uint64_t divisor) const {
  const Charge& queued = uncredited_[static_cast<std::size_t>(traffic)];
  const Config& config = context_.config();
  return queued.messages * divisor >=
             std::min<std::uint64_t>(config.max_queued_messages, peer_.queued_messages) ||
         queued.bytes * divisor >= std::min<std::uint64_t>(config.max_queued_bytes, peer_.queued_bytes);
}

Failure Sender::refusal(const Envelope& envelope) const {
  if (closed_) return closed_;
  const std::size_t metadata_bytes = envelope.metadata.size();
  const std::size_t count = envelope.buffers.size();
  if (!own_.admit(metadata_bytes, count)) return own_.refusal(metadata_bytes, count, "this end");
  if (open_ && !peer_.admit(metadata_bytes, count)) return peer_.refusal(metadata_bytes, count, label_);
  return std::nullopt;
}

Future<void> Sender::room(Timeout timeout) {
  if (closed_ || !full()) return {};
  if (engine_.on_own_thread()) {
    // Waiting here could hold up the very handlers that would make room.
    return Promise<void>::failed(
        engine_,
        Overloaded(fmt::format(
            "the queue to {} is full (max_queued_messages, max_queued_bytes); try again later", label_)));
  }
  return room_waiters_.join(timeout, [this] {
    return fmt::format("timed out waiting for room in the queue to {}; nothing was sent", label_);
  });
}

Future<void> Sender::room_later() {
  if (closed_ || !full()) return {};
  return room_waiters_.join({}, [] { return ""; });
}

void Sender::wake_room_waiters() {
  while (!room_waiters_.empty()) room_waiters_.take_first().succeed();
}

Operation<void> Sender::send(const Envelope& envelope, Timeout timeout,
                             Callback<void(const Error&)> on_failure) {
  if (const Failure refused = refusal(envelope)) {
    if (on_failure) on_failure(*refused);
    return {Promise<void>::failed(engine_, *refused), context_.ready()};
  }

  const std::size_t credit =
      kInlineCredit - uncredited_[static_cast<std::size_t>(envelope.traffic)].inline_bytes;
  const std::size_t frame_limit = std::min(own_.frame_bytes, peer_.frame_bytes);
  const std::size_t bare_frame = Limits::frame_for(envelope.metadata.size(), envelope.buffers.size());
  const std::size_t allowance =
      std::min({credit, kMaxInlineBytes, frame_limit - std::min(frame_limit, bare_frame)});
  std::size_t inline_bytes = 0;
  Vector<BufferEntry> entries;
  entries.reserve(envelope.buffers.size());
  std::shared_ptr<Outgoing> message;
  for (const Buffer& buffer : envelope.buffers) {
    const Device target = target_of(buffer);
    const bool fits = buffer.device.is_cpu() && target.is_cpu() && buffer.size <= allowance - inline_bytes;
    entries.push_back({buffer.size, buffer.device, target, fits || buffer.size == 0});
    if (entries.back().is_inline != 0) {
      inline_bytes += buffer.size;
      continue;
    }
    if (!message) message = make_pooled<Outgoing>(engine_);
    group_for(message->groups, buffer.device, target)
        .ranges.push_back({buffer.bytes().data(), buffer.size, buffer.device, target});
    message->loaned.keep(buffer);
  }

  if (!message && !open_) message = make_pooled<Outgoing>(engine_);
  std::optional<FrameLink::Cork> cork;
  if (message) cork.emplace(link_);
  announce(envelope, entries, inline_bytes, message);
  if (!message && link_.flushed() == link_.queued()) return {context_.ready(), context_.ready()};

  if (!message) message = make_pooled<Outgoing>(engine_);
  message->on_failure = std::move(on_failure);
  Operation<void> operation = track(message, timeout);
  if (open_) on_announced(message);
  // Not while transfers wait for a channel, or they might never get past those that fail.
  if (!message->groups.empty() && unrouted_.empty()) channels_.retry_starved();
  List<Unrouted> transfers;
  for (std::size_t group = 0; group < message->groups.size(); ++group) {
    if (!envelope.marks || message->groups[group].source.is_cpu()) transfers.push_back({message, group});
  }
  if (envelope.marks) hold(message, envelope.marks);
  route(std::move(transfers));
  cork.reset();
  on_flushed();
  return operation;
}

void Sender::announce(const Envelope& envelope, std::span<const BufferEntry> entries,
                      std::size_t inline_bytes, const std::shared_ptr<Outgoing>& message) {
  const Charge charge{1,
                      sizeof(MessageHeader) + entries.size_bytes() + envelope.metadata.size() + inline_bytes,
                      inline_bytes};
  uncredited_[static_cast<std::size_t>(envelope.traffic)] += charge;
  const bool nearly_full = filled(envelope.traffic, 2);
  const MessageHeader header{static_cast<std::uint32_t>(envelope.metadata.size()),
                             static_cast<std::uint32_t>(entries.size()),
                             envelope.lane,
                             envelope.traffic,
                             nearly_full,
                             0};

  Vector<iovec> pieces;
  pieces.reserve(4 + entries.size());
  pieces.insert(pieces.end(), {iovec{}, piece_of(bytes_of(header)), piece_of(std::as_bytes(entries)),
                               piece_of(envelope.metadata)});
  for (std::size_t i = 0; i < entries.size(); ++i) {
    if (entries[i].is_inline != 0 && entries[i].size > 0)
      pieces.push_back(piece_of(envelope.buffers[i].bytes()));
  }
  if (open_) return link_.send_pieces(FrameType::kMessage, 0, pieces);
  Vector<std::byte>& frame = early_.emplace_back(Early{message, header, charge, {}}).frame;
  frame.resize(charge.bytes);
  std::byte* end = frame.data();
  for (const iovec& piece : pieces)
    end = std::copy_n(static_cast<const std::byte*>(piece.iov_base), piece.iov_len, end);
}

void Sender::on_announced(const std::shared_ptr<Outgoing>& message) {
  message->announced = true;
  message->frame_end = link_.queued();
  unflushed_.push_back(message);
  for (Outgoing::Group& group : message->groups) {
    group.id = next_transfer_++;
    if (group.cancelled_early) cancel(group.id, *group.cancelled_early);
  }
}

void Sender::cancel(TransferId id, std::string_view reason) {
  if (!closed_) link_.send(FrameType::kCancel, 0, WireWriter().put(id).put_text(reason).bytes());
}

Operation<void> Sender::track(const std::shared_ptr<Outgoing>& message, Timeout timeout) {
  message->sender = this;
  message->place = pending_.insert(pending_.end(), message);
  message->result = Promise<void>(engine_);
  message->transfers = message->groups.size();

  if (timeout) {
    message->deadline = engine_.start_timer(*timeout, [this, &message = *message] { time_out(message); });
  }
  return {message->result.future(),
          message->transfers > 0 ? message->loaned.start(engine_) : context_.ready()};
}

void Sender::expire(const Future<void>& sent) {
  const auto found = std::ranges::find_if(
      pending_, [&](const auto& message) { return FutureAccess::same(message->result.future(), sent); });
  if (found != pending_.end()) time_out(**found);
}

void Sender::time_out(Outgoing& message) {
  // The buffers first: the caller may write them as soon as it sees the result.
  message.timed_out = true;
  for (const Outgoing::Group& group : message.groups) {
    if (group.slot) channels_.revoke(*group.slot, group.id);
  }
  // Either may drop the last reference but this one.
  engine_.dispose(*message.place);
  if (message.hold.active()) let_go(message);
  route();
  message.finish(TimedOut(fmt::format("timed out sending to {}; the message may still arrive", label_)));
}

void Sender::hold(const std::shared_ptr<Outgoing>& message, const std::shared_ptr<Marks>& marks) {
  message->held_place = held_.insert(held_.end(), message);
  message->hold.begin(engine_, marks, [this, &message = *message](const Failure& failure) {
    if (failure) message.doomed = failure;
    let_go(message);
  });
}

void Sender::let_go(Outgoing& message) {
  List<Unrouted> transfers;
  for (std::size_t group = 0; group < message.groups.size(); ++group) {
    if (!message.groups[group].source.is_cpu()) transfers.push_back({*message.held_place, group});
  }
  message.hold.end(engine_);
  engine_.dispose(std::move(*message.held_place));
  held_.erase(message.held_place);
  route(std::move(transfers));
}

// Whoever hears of a transfer without a route may close the pipe, and then the others must not stay behind.
void Sender::route(List<Unrouted> transfers) {
  const auto started = [this](const Unrouted& transfer) { return start(transfer); };
  transfers.remove_if(started);
  if (closed_) transfers.remove_if(started);
  unrouted_.splice(unrouted_.end(), transfers);
}

bool Sender::start(const Unrouted& transfer) {
  Outgoing::Group& group = transfer.message->groups[transfer.group];
  std::optional<std::uint16_t> slot;
  Failure no_route = transfer.message->timed_out ? revoked() : closed_;
  if (!no_route) no_route = transfer.message->doomed;
  if (!no_route)
    no_route = attempt(ErrorKind::kInvalidArgument, [&] {
      slot = channels_.choose(group.source, group.target, total_size(group.ranges));
    });
  if (no_route) {
    const std::string_view reason = transfer.message->timed_out ? "" : no_route->what();
    if (transfer.message->announced) {
      cancel(group.id, reason);
    } else {
      group.cancelled_early = reason;
    }
    transfer.message->finish_transfer(transfer.group, no_route);
    engine_.dispose(transfer.message);
    return true;
  }
  if (!slot) return false;
  group.slot = slot;
  channels_.send(*slot, group.id, group.ranges, [transfer](const Failure& failure) {
    transfer.message->finish_transfer(transfer.group, failure);
  });
  link_.send(FrameType::kStart, *slot, bytes_of(group.id));
  return true;
}

void Sender::on_flushed() {
  while (!unflushed_.empty() && unflushed_.front()->frame_end <= link_.flushed()) {
    std::shared_ptr<Outgoing> message = std::move(unflushed_.front());
    unflushed_.pop_front();
    message->flushed = true;
    if (message->transfers == 0) message->finish(std::nullopt);
    engine_.dispose(std::move(message));
  }
}

void Sender::on_credit(Bytes body) {
  WireReader reader(body);
  for (Charge& uncredited : uncredited_) {
    const auto credit = reader.get<Charge>();
    if (!credit.within(uncredited)) throw InvalidMessage("it returned more credit than it was owed");
    uncredited -= credit;
  }
  if (!full()) wake_room_waiters();
}

void Sender::abort(const Error& reason) {
  closed_ = reason;
  wake_room_waiters();
  while (!pending_.empty()) pending_.front()->finish(reason);
  for (auto& message : std::exchange(unflushed_, {})) engine_.dispose(std::move(message));
  for (Early& early : std::exchange(early_, {})) engine_.dispose(std::move(early.message));
  while (!held_.empty()) let_go(*held_.front());
  route();
}

}  // namespace tensorway::detail
