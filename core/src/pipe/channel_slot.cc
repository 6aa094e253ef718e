#include "pipe/channel_slot.h"

#include <fmt/format.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "pipe/inner_traffic.h"
#include "tensorway/backend/offload.h"

namespace tensorway::detail {
namespace {

using Slot = ChannelSet::Slot;

/// No channel says more than a few words before its other end has answered.
constexpr std::size_t kMostEarlyFrames = 64;

/// While another channel does its work, one that was starved is tried again this often.
constexpr Clock::duration kRetryInterval = std::chrono::seconds(1);
/// For a channel that cannot stop a receive.
constexpr Clock::duration kGraceToFinish = std::chrono::seconds(2);

constexpr std::string_view kCompletedTwice = "completed a transfer twice";

/// A peer that waits for a connection which cannot be accepted hears nothing, so look before asking for one.
void require_descriptors() {
  // A listener, a socket, shared memory and a handle to the peer's process.
  std::array<Fd, 4> trial;
  for (Fd& descriptor : trial) {
    descriptor = Fd::open([] { return eventfd(0, EFD_CLOEXEC); });
    if (!descriptor) throw Overloaded(describe_errno(errno) + " at one end; close some, or raise ulimit -n");
  }
}

bool may_pass(const Error& reason) { return reason.kind() != ErrorKind::kInvalidArgument; }

Slot::Obstacle obstacle_from(const Error& reason) {
  return {*reason.what() == '\0' ? "the peer gave no reason" : reason.what(), may_pass(reason)};
}

}  // namespace

Slot::Slot(ChannelSet& set, std::uint16_t index, const ChannelFactory& factory)
    : index(index),
      factory(factory),
      set_(set),
      engine_(set.context_.engine()),
      completions_(set.completions_),
      side_(set.context_, set.terms_) {
  use.name = factory.name();
  if (factory.reach() < set.terms_.distance) {
    obstacle_ = {factory.reach() == Reach::kHost ? "the peer is on another host"
                                                 : "the peer is another process"};
  }
}

Slot::Answer Slot::ask(Device source, Device target) {
  open();
  if (ruled_out()) return Answer::kNo;
  if (state_ != State::kOpen || !peer_receives_) return Answer::kNotYet;
  if (source.is_cpu() && target.is_cpu()) return Answer::kYes;

  const auto [entry, first] = probes_.try_emplace({source, target});
  Probe& probe = entry->second;
  if (first) {
    probe.deadline = engine().start_timer(config().connect_timeout, [this, source, target] {
      on_probed(source, target, PeerLost("it did not link the two devices within connect_timeout_s"));
    });
    if (!channel->probe(source, target)) {
      probe.over = true;
      engine().cancel_timer(probe.deadline);
    }
  }
  if (!probe.over) return Answer::kNotYet;
  return probe.obstacle ? Answer::kNo : Answer::kYes;
}

void Slot::probed(Device source, Device target, const Failure& obstacle) {
  completions_->push([this, source, target, obstacle] { on_probed(source, target, obstacle); });
}

void Slot::on_probed(Device source, Device target, const Failure& obstacle) {
  const auto found = probes_.find({source, target});
  if (found == probes_.end() || std::exchange(found->second.over, true)) return;
  engine().cancel_timer(found->second.deadline);
  if (obstacle) found->second.obstacle = obstacle_from(*obstacle);
  set_.routes_changed();
}

Slot::Obstacle* Slot::obstacle(Device source, Device target) {
  if (obstacle_) return &*obstacle_;
  const auto found = probes_.find({source, target});
  return found != probes_.end() && found->second.obstacle ? &*found->second.obstacle : nullptr;
}

ChannelUse Slot::describe() const {
  ChannelUse described = use;
  if (obstacle_) described.unusable = obstacle_->reason;
  if (completed_twice_) described.unusable = fmt::format("it {}", kCompletedTwice);
  for (const auto& [devices, probe] : probes_) {
    if (probe.obstacle) described.unlinked.push_back({devices.first, devices.second, probe.obstacle->reason});
  }
  return described;
}

void Slot::send(TransferId id, Ranges source, Completion done) {
  use.bytes_sent += total_size(source);
  ++meter.messages_sent;
  channel->send(id, source, track(sends_, id, {std::move(done), Clock::now()}));
}

void Slot::revoke(TransferId id) {
  if (!ended() && sends_.contains(id)) channel->revoke(id);
}

void Slot::recv(TransferId id, Ranges target, Completion done) {
  use.bytes_received += total_size(target);
  ++meter.messages_received;
  Completion tracked = track(receives_, id, {std::move(done), {}});
  if (ended()) return tracked(InvalidMessage("the sender gave up the channel that it had chosen"));
  channel->recv(id, target, std::move(tracked));
}

void Slot::discard(TransferId id) {
  if (!ended()) channel->discard(id);
}

bool Slot::stop_receiving(TransferId id) {
  if (ended() || !receives_.contains(id) || channel->stop_receiving(id)) return true;
  engine_.start_timer(kGraceToFinish, [this, self = shared_from_this(), id] {
    if (receives_.contains(id))
      fail(PeerLost(fmt::format("channel {} went on writing after a time-out", use.name)));
  });
  return false;
}

Completion Slot::track(Transfers& table, TransferId id, Transfer transfer) {
  ++meter.queue_depth;
  table.emplace(id, std::move(transfer));
  return
      [self = shared_from_this(), &table, id](const Failure& failure) { self->complete(table, id, failure); };
}

void Slot::complete(Transfers& table, TransferId id, const Failure& failure) {
  const auto node = table.extract(id);
  if (node.empty()) {
    completed_twice_ = true;
    return fail(InvalidArgument(fmt::format("channel {} {}", use.name, kCompletedTwice)));
  }
  Transfer& transfer = node.mapped();
  --meter.queue_depth;
  if (failure && !ended()) ++meter.errors;
  if (transfer.began && !failure) meter.latency.add(Clock::now() - *transfer.began);
  completions_->push([self = shared_from_this(), done = std::move(transfer.done), failure] {
    self->guard([&] { done(failure); });
  });
}

void Slot::open() {
  if (state_ != State::kUntried) return;
  state_ = State::kOpening;
  set_.link_.send(FrameType::kChannelOpen, index);
  deadline_ = engine().start_timer(config().connect_timeout, [this] {
    const PeerLost late("it did not open within connect_timeout_s");
    // Once we have reported, the peer may be sending; only our own sending can be called off.
    state_ == State::kOpening ? give_up(late) : rule_out(late);
  });
  if (obstacle_) return fail(InvalidArgument(obstacle_->reason));
  if (!factory.needs_preparing()) return create();
  preparing_ = std::make_shared<bool>(true);
  run_blocking(
      engine(),
      [context = set_.context_.shared_from_this(), &kind = factory] { kind.prepare(context->config()); },
      [this, wanted = preparing_](const Failure& failure) {
        if (*wanted) failure ? fail(*failure) : create();
      });
}

void Slot::create() {
  preparing_.reset();
  guard([this] {
    channel = factory.create(*this);
    channel->open();
  });
  for (const auto& frame : std::exchange(early_, {})) guard([&] { on_frame(frame.first, frame.second); });
}

void Slot::on_frame(FrameType type, Bytes body) {
  if (type == FrameType::kChannelOpen) return open();
  if (state_ == State::kUntried) throw InvalidMessage("a frame concerns a channel that was never opened");
  if (ended() || failed_) return;
  WireReader reader(body);
  if (type == FrameType::kChannelState) return on_report(reader);
  if (preparing_) {
    if (early_.size() == kMostEarlyFrames) throw InvalidMessage("it floods a channel that is not open");
    return static_cast<void>(early_.emplace_back(type, std::vector(body.begin(), body.end())));
  }
  guard([&] {
    if (type == FrameType::kSideInvite) return on_invite(reader);
    if (type == FrameType::kChannelControl) return channel->on_control(body);
    const InnerTransfer transfer = set_.inner_->on_started(reader);
    channel->on_inner(transfer, reader.rest());
  });
}

void Slot::abort(const Error& reason) {
  if (std::exchange(state_, State::kEnded) == State::kEnded) return;
  engine().cancel_timer(deadline_);
  for (auto& [devices, probe] : probes_) engine().cancel_timer(probe.deadline);
  if (preparing_) *preparing_ = false;
  side_.close();
  // The channel itself stays until the pipe goes: its side connection must not end before the goodbye.
  if (channel) channel->abort(reason);
}

void Slot::fail(const Error& reason) {
  if (ended() || std::exchange(failed_, true)) return;
  completions_->push([this, reason] {
    if (!ended()) state_ == State::kOpening ? give_up(reason) : set_.owner_.on_channel_failed(reason);
  });
}

void Slot::open_side(std::string_view transport, Transport::Load load, Gate::OnSide on_open) {
  side_transport_ = transport.empty() ? set_.terms_.transport : &registry().transport(transport);
  require_descriptors();
  side_load_ = load;
  on_side_ = std::move(on_open);
  if (dialled()) return;
  WireWriter invitation;
  side_.invite(*side_transport_, invitation, hand_over());
  set_.link_.send(FrameType::kSideInvite, index, invitation.bytes());
}

void Slot::opened(const Failure& cannot_receive) {
  completions_->push([this, cannot_receive] {
    if (state_ != State::kOpening) return;
    state_ = State::kOpen;
    receives_ok_ = !cannot_receive;
    report(cannot_receive ? Report::kSendingOnly : Report::kReceiving,
           cannot_receive.value_or(InvalidArgument("")));
    decided();
  });
}

TransferId Slot::send_inner(Bytes note, Ranges source, Completion done) {
  return set_.inner_->send(index, note, source, std::move(done));
}

void Slot::revoke_inner(TransferId id) { set_.inner_->revoke(id); }

void Slot::recv_inner(InnerTransfer transfer, Ranges target, Completion done) {
  set_.inner_->recv(transfer, target, std::move(done));
}

void Slot::discard_inner(InnerTransfer transfer) { set_.inner_->discard(transfer); }

bool Slot::stop_inner(InnerTransfer transfer) {
  return set_.stop_receiving(static_cast<std::uint16_t>(transfer.channel), transfer.id);
}

void Slot::note_staged(std::size_t bytes, std::string_view reason) {
  if (std::exchange(use.bytes_staged, use.bytes_staged + bytes) > 0) return;
  set_.context_.log_once(LogLevel::kWarning, use.name + std::string(reason),
                         fmt::format("channel {} makes one more copy on the way to {}: {}", use.name,
                                     set_.owner_.label(), reason));
}

Gate::OnSide Slot::hand_over() {
  return [this](std::unique_ptr<Connection> side) { guard([&] { on_side_(std::move(side)); }); };
}

void Slot::on_invite(WireReader& invitation) {
  if (side_transport_ == nullptr || !dialled() || std::exchange(invited_, true)) {
    throw InvalidMessage("an invitation to a side connection that nobody asked for");
  }
  side_.answer(*side_transport_, side_load_, invitation, hand_over(),
               [this](const Error& error) { fail(error); });
}

void Slot::on_report(WireReader& reader) {
  const auto report = reader.get<Report>();
  const auto kind = std::clamp(reader.get<ErrorKind>(), ErrorKind::kTimedOut, ErrorKind::kRemote);
  const Error reason(kind, reader.get_text());
  if (std::exchange(peer_reported_, true)) throw InvalidMessage("a channel's state was reported twice");
  peer_receives_ = report == Report::kReceiving;
  if (peer_receives_) return decided();
  if (report == Report::kGaveUp) abort(reason);
  rule_out(reason);
}

void Slot::report(Report what, const Error& reason) {
  set_.link_.send(FrameType::kChannelState, index,
                  WireWriter().put(what).put(reason.kind()).put_text(reason.what()).bytes());
}

void Slot::give_up(const Error& reason) {
  report(Report::kGaveUp, reason);
  abort(reason);
  rule_out(reason);
}

void Slot::rule_out(const Error& reason) {
  if (!obstacle_) {
    obstacle_ = obstacle_from(reason);
    if (ended() && reason.kind() == ErrorKind::kOverloaded) retry_at = Clock::now() + kRetryInterval;
  }
  decided();
}

void Slot::decided() {
  if (state_ != State::kOpening && peer_reported_) engine().cancel_timer(deadline_);
  set_.routes_changed();
}

}  // namespace tensorway::detail
