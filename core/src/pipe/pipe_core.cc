#include "pipe/pipe_core.h"

#include <fmt/format.h>

namespace tensorway::detail {
namespace {

/// How long a closed pipe waits for a peer that takes none of its bytes.
constexpr Clock::duration kLinger = std::chrono::seconds(2);

}  // namespace

PipeCore::PipeCore(std::shared_ptr<ContextCore> context, std::string label)
    : context_(std::move(context)),
      engine_(context_->engine()),
      label_(std::move(label)),
      link_(engine_, context_->config(), *this),
      pulse_(engine_, link_, context_->config().peer_timeout),
      channels_(*context_, terms_, link_, *this),
      sender_(*context_, link_, channels_, label_),
      receiver_(*context_, link_, channels_) {}

void PipeCore::dial(const Transport& transport, std::string_view address, std::string peer_name,
                    std::shared_ptr<Sink> sink) {
  terms_.peer_name = std::move(peer_name);
  terms_.dialled = &transport;
  terms_.dialled_address = address;
  std::unique_ptr<Connection> connection;
  try {
    connection = transport.connect(engine_, address, Transport::Load::kControl);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInvalidArgument) throw;
    timer_ = engine_.start_timer({}, [this, error] { on_setup_failed(error); });
  }
  sink_ = std::move(sink);
  if (!connection) return;
  auto dialogue = std::make_shared<Dialogue>(
      engine_, std::move(connection), context_->config().connect_timeout, Callback<void(const Error&)>());
  set_up(dialogue);
  watch_dial(0);
  dial_handshake(*dialogue, context_->config().secret, Token{}, [this] { setup_->greet(); });
}

// The kernel completes connections for a frozen process too. As with heartbeats, ticks are counted and not
// the time, so that a process which was itself stopped blames nobody.
void PipeCore::watch_dial(int silent_ticks) {
  constexpr int kTicks = 8;
  if (silent_ticks == kTicks) return on_silence();
  const auto tick = [this, silent_ticks, turns = setup_->turns()] {
    watch_dial(setup_->turns() == turns ? silent_ticks + 1 : 0);
  };
  timer_ = engine_.start_timer(Clock::duration(context_->config().peer_timeout) / kTicks, tick);
}

void PipeCore::accept(std::shared_ptr<Gate> gate, std::shared_ptr<Dialogue> dialogue,
                      std::shared_ptr<Sink> sink) {
  gate->add_user();
  terms_.dialled = &gate->transport();
  terms_.gate = std::move(gate);
  label_ = "the peer at " + dialogue->peer_address();
  context_->note_caller(dialogue->peer_address());
  sink_ = std::move(sink);
  set_up(std::move(dialogue));
  setup_->greet();
}

void PipeCore::set_up(std::shared_ptr<Dialogue> dialogue) {
  dialogue->on_failure([this](const Error& error) { on_setup_failed(error); });
  setup_ =
      std::make_shared<Setup>(*context_, terms_, std::move(dialogue),
                              [this](std::unique_ptr<Connection> control) { on_open(std::move(control)); });
}

void PipeCore::on_open(std::unique_ptr<Connection> control) {
  engine_.dispose(std::move(setup_));
  engine_.cancel_timer(timer_);
  state_ = State::kOpen;
  was_open_ = true;
  if (const std::string worker = fmt::format("worker \"{}\"", terms_.peer_name);
      !terms_.peer_name.empty() && !label_.starts_with(worker)) {
    label_ = terms_.dialling() ? fmt::format("{} at {}", worker, label_) : worker;
  }
  engine_.log(LogLevel::kInfo, fmt::format("connected to {} over {}", label_, terms_.transport->name()));
  sender_.open(terms_.peer_limits);
  link_.attach(std::move(control));
  pulse_.start([this] { on_silence(); });
  channels_.start();
  sink_->on_open(*this);
  sender_.route();
}

void PipeCore::on_setup_failed(const Error& error) {
  const Error reason(error.kind(), fmt::format("cannot reach {}: {}", label_, error.what()));
  // Nobody is waiting for a pipe that was never accepted, so only the log can tell.
  if (!terms_.dialling())
    engine_.log(error.kind() == ErrorKind::kPeerLost ? LogLevel::kDebug : LogLevel::kWarning, reason.what());
  end(reason);
}

void PipeCore::on_silence() {
  fell_silent_ = true;
  const PeerLost reason(
      fmt::format("no sign of life for {:g} s (peer_timeout_s); it is frozen, or the network is cut",
                  std::chrono::duration<double>(context_->config().peer_timeout).count()));
  state_ == State::kOpen ? on_broken(reason) : on_setup_failed(reason);
}

Operation<void> PipeCore::send(const Envelope& envelope, Timeout timeout,
                               Callback<void(const Error&)> on_failure) {
  if (meter() != nullptr && state_ <= State::kOpen) {
    ++meter_.messages_sent;
    meter_.bytes_sent += envelope.metadata.size();
    for (const Buffer& buffer : envelope.buffers) meter_.bytes_sent += buffer.size;
  }
  return sender_.send(envelope, timeout, std::move(on_failure));
}

void PipeCore::on_message(Bytes body) {
  std::shared_ptr<Incoming> message = receiver_.on_message(body);
  if (meter() != nullptr) {
    ++meter_.messages_received;
    meter_.bytes_received += message->metadata.size();
    for (const BufferInfo& buffer : message->buffers) meter_.bytes_received += buffer.size;
  }
  sink_->on_message(*this, std::move(message));
}

void PipeCore::on_frame(const FrameHeader& header, Bytes body) {
  // A send that an earlier frame completed must succeed, even if this frame ends the pipe.
  channels_.run_completions();
  if (header.type == FrameType::kGoodbye) return end(Closed(label_ + " closed the pipe"));
  if (state_ != State::kOpen) return;
  switch (header.type) {
    case FrameType::kMessage:
      return on_message(body);
    case FrameType::kStart:
      return receiver_.on_start(header.slot, body);
    case FrameType::kCancel:
      return receiver_.on_cancel(body);
    case FrameType::kCredit:
      return sender_.on_credit(body);
    case FrameType::kHeartbeat:
      return pulse_.on_heartbeat(body);
    case FrameType::kChannelOpen:
    case FrameType::kChannelState:
    case FrameType::kSideInvite:
    case FrameType::kChannelControl:
    case FrameType::kInner:
      return channels_.on_frame(header, body);
    default:
      throw InvalidMessage(
          fmt::format("a frame has the unknown type {}", static_cast<unsigned>(header.type)));
  }
}

void PipeCore::on_broken(const Error& error) {
  channels_.run_completions();
  on_channel_failed(error);
}

void PipeCore::on_channel_failed(const Error& error) {
  const bool invalid = error.kind() == ErrorKind::kInvalidMessage;
  const Error reason(invalid ? error.kind() : ErrorKind::kPeerLost,
                     fmt::format(fmt::runtime(invalid ? "{} broke the protocol: {}" : "peer lost: {}: {}"),
                                 label_, error.what()));
  if (state_ == State::kOpen) {
    ++meter_.pipes_lost;
    engine_.log(invalid || fell_silent_ ? LogLevel::kWarning : LogLevel::kInfo, reason.what());
  }
  end(reason);
}

void PipeCore::close(const Error& reason) {
  if (state_ == State::kSettingUp) return end(reason);
  if (state_ != State::kOpen) return;
  state_ = State::kLingering;
  link_.end_batch();
  abort(reason);
  link_.send(FrameType::kGoodbye);
  linger();
}

void PipeCore::linger() {
  timer_ = engine_.start_timer(kLinger, [this, before = link_.delivered()] {
    if (link_.delivered() > before) return linger();
    if (before + sizeof(FrameHeader) < link_.queued()) {
      engine_.log(LogLevel::kWarning, label_ + " has stopped reading; the last messages to it may be lost");
    }
    end(Closed("the pipe was closed"));
  });
}

void PipeCore::abort(const Error& reason) {
  pulse_.stop();
  std::shared_ptr<Sink> sink = std::move(sink_);
  // The sink first: what it makes of the reason should win over the same news through its operations.
  sink->on_closed(*this, reason);
  engine_.dispose(std::move(sink));
  sender_.abort(reason);
  receiver_.abort(reason);
  channels_.abort(reason);
}

void PipeCore::end(const Error& reason) {
  const State before = std::exchange(state_, State::kEnded);
  if (before == State::kEnded) return;
  // A batch may have left since the last poll.
  sender_.on_flushed();
  if (before != State::kLingering) abort(reason);
  engine_.cancel_timer(timer_);
  if (setup_) setup_->close();
  engine_.dispose(std::move(setup_));
  link_.close();
  channels_.release();
  if (terms_.gate) terms_.gate->remove_user();
  context_->forget(*this);
}

PeerMetrics PipeCore::metrics() const {
  PeerMetrics now = meter_;
  now.peer = peer_label();
  if (state_ == State::kOpen) {
    PipeInfo described = info();
    now.transport = std::move(described.transport);
    now.routes = std::move(described.routes);
    now.send_queue_depth = sender_.queue_depth();
    now.receive_queue_depth = receiver_.queue_depth();
  }
  channels_.describe(now);
  return now;
}

PipeInfo PipeCore::info() const {
  PipeInfo info;
  info.peer = label_;
  if (was_open_) info.transport = terms_.transport->name();
  channels_.describe(info);
  return info;
}

}  // namespace tensorway::detail
