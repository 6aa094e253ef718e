#include "pipe/channel_slot.h"

#include <fmt/format.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "pipe/channel_set.h"
#include "tensorway/backend/offload.h"

namespace tensorway::detail {
namespace {

/// No channel sends more than a few control messages before its other end has answered.
constexpr std::size_t kMaxEarlyFrames = 64;
/// How often a channel that lacked descriptors, or a side connection of an open channel, is tried again.
constexpr Clock::duration kRetryInterval = std::chrono::seconds(1);
/// How long a channel that cannot stop a receive may go on writing after the time-out.
constexpr Clock::duration kGraceToFinish = std::chrono::seconds(2);

/// Throws `Overloaded` unless a side connection could be made now. A peer whose connection cannot be accepted
/// gets no error, and would wait for its time-out.
void require_descriptors() {
  // A listener, a socket, shared memory and a handle to the peer's process.
  std::array<Fd, 4> trial;
  for (Fd& descriptor : trial) {
    descriptor = Fd::open([] { return eventfd(0, EFD_CLOEXEC); });
    if (!descriptor) throw Overloaded(describe_errno(errno) + " at one end; close some, or raise ulimit -n");
  }
}

}  // namespace

ChannelSlot::Obstacle::Obstacle(const Error& error)
    : reason(*error.what() == '\0' ? "the peer gave no reason" : error.what()),
      transient(error.kind() != ErrorKind::kInvalidArgument) {}

ChannelSlot::ChannelSlot(PipeState& pipe, ChannelSet& set, std::uint16_t index, const ChannelFactory& factory)
    : index(index), factory(factory), pipe_(pipe), set_(set) {
  if (factory.reach() >= pipe.negotiated.distance) return;
  obstacle_.emplace(InvalidArgument(factory.reach() == Reach::kHost ? "the peer is on another host"
                                                                    : "the peer is another process"));
}

ChannelSlot::Usability ChannelSlot::try_use(Device source, Device target) {
  open();
  if (ruled_out()) return Usability::kUnusable;
  if (state_ != State::kOpen || peer_report_ != Report::kReceiving) return Usability::kUnknown;
  if (source.is_cpu() && target.is_cpu()) return Usability::kUsable;

  const auto [entry, first] = probes_.try_emplace({source, target});
  Probe& probe = entry->second;
  if (first) probe.answered = !channel->probe(source, target);
  if (first && !probe.answered) {
    probe.deadline = engine_.start_timer(config().connect_timeout, [this, source, target] {
      probed(source, target, PeerLost("it did not link the two devices within connect_timeout_s"));
    });
  }
  if (!probe.answered) return Usability::kUnknown;
  return probe.obstacle ? Usability::kUnusable : Usability::kUsable;
}

void ChannelSlot::probed(Device source, Device target, const Failure& obstacle) {
  completions_->push([this, source, target, obstacle] {
    const auto found = probes_.find({source, target});
    if (ended() || found == probes_.end() || std::exchange(found->second.answered, true)) return;
    engine_.cancel_timer(found->second.deadline);
    if (obstacle) found->second.obstacle.emplace(*obstacle);
    set_.route();
  });
}

ChannelSlot::Obstacle* ChannelSlot::obstacle(Device source, Device target) {
  if (!factory.carries(source.type, target.type)) return nullptr;
  if (obstacle_) return &*obstacle_;
  const auto found = probes_.find({source, target});
  return found != probes_.end() && found->second.obstacle ? &*found->second.obstacle : nullptr;
}

ChannelUse ChannelSlot::describe() const {
  ChannelUse use{name, metrics.bytes_sent, metrics.bytes_received, bytes_staged_, {}, {}};
  if (obstacle_) use.unusable = obstacle_->reason;
  if (completed_twice_) use.unusable = "it completed a transfer twice";
  for (const auto& [devices, probe] : probes_) {
    if (probe.obstacle) use.unlinked.push_back({devices.first, devices.second, probe.obstacle->reason});
  }
  return use;
}

void ChannelSlot::send(TransferId id, Ranges source, Completion done) {
  metrics.bytes_sent += total_size(source);
  ++metrics.messages_sent;
  channel->send(id, source, track(sends_, id, {std::move(done), Clock::now()}));
}

void ChannelSlot::revoke(TransferId id) {
  if (!ended() && sends_.contains(id)) channel->revoke(id);
}

void ChannelSlot::recv(TransferId id, Ranges target, Completion done) {
  metrics.bytes_received += total_size(target);
  ++metrics.messages_received;
  Completion tracked = track(receives_, id, {std::move(done), {}});
  if (ended()) return tracked(InvalidMessage("the sender gave up the channel that it had chosen"));
  channel->recv(id, target, std::move(tracked));
}

void ChannelSlot::discard(TransferId id) {
  if (!ended()) channel->discard(id);
}

bool ChannelSlot::stop_receiving(TransferId id) {
  if (ended() || !receives_.contains(id) || channel->stop_receiving(id)) return true;
  engine_.start_timer(kGraceToFinish, [this, self = shared_from_this(), id] {
    if (receives_.contains(id))
      fail(PeerLost(fmt::format("channel {} went on writing after a time-out", name)));
  });
  return false;
}

Completion ChannelSlot::track(Transfers& table, TransferId id, Transfer transfer) {
  ++metrics.queue_depth;
  table.emplace(id, std::move(transfer));
  return
      [self = shared_from_this(), &table, id](const Failure& failure) { self->complete(table, id, failure); };
}

void ChannelSlot::complete(Transfers& table, TransferId id, const Failure& failure) {
  const auto node = table.extract(id);
  if (node.empty()) {
    completed_twice_ = true;
    return fail(InvalidArgument(fmt::format("channel {} completed a transfer twice", name)));
  }
  Transfer& transfer = node.mapped();
  --metrics.queue_depth;
  if (failure && !ended()) ++metrics.errors;
  if (transfer.began && !failure) metrics.latency.add(Clock::now() - *transfer.began);
  completions_->push([self = shared_from_this(), done = std::move(transfer.done), failure] {
    self->fail_on_throw([&] { done(failure); });
  });
}

void ChannelSlot::open() {
  if (state_ != State::kUntried) return;
  state_ = State::kPreparing;
  pipe_.link.send(FrameType::kChannelOpen, index);
  open_deadline_ = engine_.start_timer(config().connect_timeout, [this] {
    const PeerLost late("it did not open within connect_timeout_s");
    // Once this end has reported, the peer may be sending; only this end's sending can be called off.
    state_ == State::kOpen ? on_decided(late) : give_up(late);
  });
  if (obstacle_) return fail(InvalidArgument(obstacle_->reason));
  if (!factory.needs_preparing()) return create();
  run_blocking(
      engine_, [context = pipe_.context, &kind = factory] { kind.prepare(context->config()); },
      [self = shared_from_this()](const Failure& failure) {
        if (!self->ended()) failure ? self->fail(*failure) : self->create();
      });
}

void ChannelSlot::create() {
  state_ = State::kOpening;
  fail_on_throw([this] {
    channel = factory.create(*this);
    channel->open();
  });
  for (const auto& [type, body] : std::exchange(early_frames_, {})) on_frame(type, body);
}

void ChannelSlot::opened(const Failure& cannot_receive) {
  completions_->push([this, cannot_receive] {
    if (state_ != State::kOpening) return;
    state_ = State::kOpen;
    can_receive_ = !cannot_receive;
    report(can_receive_ ? Report::kReceiving : Report::kSendingOnly,
           cannot_receive.value_or(InvalidArgument("")));
    on_decided(std::nullopt);
  });
}

void ChannelSlot::on_frame(FrameType type, Bytes body) {
  if (type == FrameType::kChannelOpen) return open();
  if (state_ == State::kUntried) throw InvalidMessage("a frame concerns a channel that was never opened");
  if (ended() || failed_) return;
  WireReader reader(body);
  if (type == FrameType::kChannelState) return on_report(reader);
  if (state_ == State::kPreparing) {
    if (early_frames_.size() == kMaxEarlyFrames) throw InvalidMessage("it floods a channel that is not open");
    return static_cast<void>(early_frames_.emplace_back(type, std::vector(body.begin(), body.end())));
  }
  fail_on_throw([&] {
    if (type == FrameType::kSideInvite) return on_invite(reader);
    if (type == FrameType::kChannelControl) return channel->on_control(body);
    const InnerTransfer transfer = set_.read_inner(reader);
    channel->on_inner(transfer, reader.rest());
  });
}

void ChannelSlot::abort(const Error& reason) {
  if (std::exchange(state_, State::kEnded) == State::kEnded) return;
  engine_.cancel_timer(open_deadline_);
  for (auto& [devices, probe] : probes_) engine_.cancel_timer(probe.deadline);
  engine_.cancel_timer(redial_timer_);
  side_.close();
  // The channel itself stays until the pipe goes: its side connection must not end before the goodbye.
  if (channel) channel->abort(reason);
}

void ChannelSlot::fail(const Error& reason) {
  if (ended() || std::exchange(failed_, true)) return;
  completions_->push([this, reason] {
    if (!ended()) state_ == State::kOpen ? pipe_.fail(reason) : give_up(reason);
  });
}

void ChannelSlot::open_side(std::string_view transport, Transport::Load load, AuthListener::OnSide on_open) {
  const Transport& chosen = transport.empty() ? *pipe_.negotiated.transport : registry().transport(transport);
  require_descriptors();
  side_load_ = load;
  on_side_ = std::move(on_open);
  if (dialled()) return static_cast<void>(side_transport_ = &chosen);
  WireWriter invitation;
  side_.invite(chosen, invitation, std::bind_front(&ChannelSlot::on_side, this));
  pipe_.link.send(FrameType::kSideInvite, index, invitation.bytes());
}

void ChannelSlot::on_invite(WireReader& invitation) {
  if (side_transport_ == nullptr)
    throw InvalidMessage("an invitation to a side connection that nobody asked for");
  const Bytes bytes = invitation.rest();
  invitation_.assign(bytes.begin(), bytes.end());
  dial(*std::exchange(side_transport_, nullptr));
}

// An open channel works without the connection, and the invitation holds until it is used. So a lack of
// descriptors, or a listener too busy for the handshake, need not end the pipe.
void ChannelSlot::dial(const Transport& transport) {
  const auto on_failure = [this, &transport](const Error& error) {
    const bool transient = error.kind() == ErrorKind::kPeerLost || error.kind() == ErrorKind::kOverloaded;
    if (state_ != State::kOpen || !transient) return fail(error);
    pipe_.context->log_once(LogLevel::kWarning, name + " redials",
                            fmt::format("channel {} could not open a connection to {}, and tries again: {}",
                                        name, pipe_.label, error.what()));
    redial_timer_ = engine_.start_timer(kRetryInterval, [this, &transport] { dial(transport); });
  };
  const Failure failure = attempt(ErrorKind::kInvalidArgument, [&] {
    WireReader invitation(invitation_);
    side_.answer(transport, side_load_, invitation, std::bind_front(&ChannelSlot::on_side, this), on_failure);
  });
  if (failure) on_failure(*failure);
}

void ChannelSlot::on_side(std::unique_ptr<Connection> side) {
  side_transport_ = nullptr;
  fail_on_throw([&] { std::exchange(on_side_, {})(std::move(side)); });
}

TransferId ChannelSlot::send_inner(Bytes note, Ranges source, Completion done) {
  return set_.send_inner(index, note, source, std::move(done));
}

void ChannelSlot::revoke_inner(TransferId id) { set_.revoke(id); }

void ChannelSlot::recv_inner(InnerTransfer transfer, Ranges target, Completion done) {
  set_.at(transfer.channel).recv(transfer.id, target, std::move(done));
}

void ChannelSlot::discard_inner(InnerTransfer transfer) { set_.at(transfer.channel).discard(transfer.id); }

bool ChannelSlot::stop_inner(InnerTransfer transfer) {
  return set_.at(transfer.channel).stop_receiving(transfer.id);
}

void ChannelSlot::note_staged(std::size_t bytes, std::string_view reason) {
  if (std::exchange(bytes_staged_, bytes_staged_ + bytes) > 0) return;
  pipe_.context->log_once(
      LogLevel::kWarning, name + std::string(reason),
      fmt::format("channel {} makes one more copy on the way to {}: {}", name, pipe_.label, reason));
}

void ChannelSlot::on_report(WireReader& reader) {
  if (std::exchange(peer_report_, reader.get<Report>()))
    throw InvalidMessage("a channel's state was reported twice");
  const auto kind = std::clamp(reader.get<ErrorKind>(), ErrorKind::kTimedOut, ErrorKind::kRemote);
  const Error reason(kind, reader.get_text());
  if (peer_report_ == Report::kGaveUp) abort(reason);
  on_decided(peer_report_ == Report::kReceiving ? Failure() : reason);
}

void ChannelSlot::report(Report what, const Error& reason) {
  pipe_.link.send(FrameType::kChannelState, index,
                  WireWriter().put(what).put(reason.kind()).put_text(reason.what()).bytes());
}

void ChannelSlot::give_up(const Error& reason) {
  report(Report::kGaveUp, reason);
  abort(reason);
  on_decided(reason);
}

void ChannelSlot::on_decided(const Failure& obstacle) {
  if (obstacle && !obstacle_) {
    obstacle_.emplace(*obstacle);
    if (ended() && obstacle->kind() == ErrorKind::kOverloaded) retry_at = Clock::now() + kRetryInterval;
  }
  if (state_ == State::kOpen && peer_report_) engine_.cancel_timer(open_deadline_);
  set_.route();
}

}  // namespace tensorway::detail
