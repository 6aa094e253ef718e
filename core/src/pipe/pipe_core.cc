#include "pipe/pipe_core.h"

#include <fmt/format.h>

#include "link/url_transport.h"

namespace tensorway::detail {
namespace {

/// How long a closed pipe waits for a peer that takes none of its bytes.
constexpr Clock::duration kLinger = std::chrono::seconds(2);

}  // namespace

PipeCore::PipeCore(const std::shared_ptr<ContextCore>& context, std::string label)
    : pipe_{context, std::move(label), FrameLink(context->engine(), context->config(), *this),
            std::bind_front(&PipeCore::fail, this)} {}

void PipeCore::dial(const Transport& transport, std::string_view address, std::string peer_name,
                    std::shared_ptr<Sink> sink, std::unique_ptr<Connection> connection) {
  pipe_.negotiated.peer_name = std::move(peer_name);
  pipe_.negotiated.dialled = &transport;
  pipe_.negotiated.dialled_address = address;
  try {
    if (!connection) connection = transport.connect(pipe_.engine, address, Transport::Load::kControl);
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::kInvalidArgument) throw;
    timer_ = pipe_.engine.start_timer({}, [this, error] { on_setup_failed(error); });
  }
  sink_ = std::move(sink);
  if (!connection) return;
  auto io = std::make_shared<HandshakeIo>(pipe_.engine, std::move(connection), pipe_.config.connect_timeout,
                                          Callback<void(const Error&)>());
  set_up(io);
  watch_dial(0);
  dial_handshake(*io, pipe_.config.secret, Token{}, [this] { setup_->greet(); });
}

// Gives up a set-up that makes no progress for `peer_timeout`: the kernel completes connections for a frozen
// process too. It counts ticks and not time, so that a process which was itself stopped times nobody out.
void PipeCore::watch_dial(int silent_ticks) {
  constexpr int kTicks = 8;
  if (silent_ticks == kTicks) return on_silence();
  const auto tick = [this, silent_ticks, turns = setup_->turns()] {
    watch_dial(setup_->turns() == turns ? silent_ticks + 1 : 0);
  };
  timer_ = pipe_.engine.start_timer(Clock::duration(pipe_.config.peer_timeout) / kTicks, tick);
}

void PipeCore::accept(std::shared_ptr<AuthListener> listener, std::shared_ptr<HandshakeIo> io,
                      std::shared_ptr<Sink> sink) {
  listener->add_user();
  pipe_.negotiated.dialled = &listener->transport();
  pipe_.negotiated.listener = std::move(listener);
  pipe_.label = "the peer at " + io->peer_address();
  pipe_.context->note_remote_peer(io->peer_address());
  sink_ = std::move(sink);
  set_up(std::move(io));
  setup_->greet();
}

void PipeCore::set_up(std::shared_ptr<HandshakeIo> io) {
  io->on_failure([this](const Error& error) { on_setup_failed(error); });
  setup_ =
      std::make_shared<Setup>(*pipe_.context, pipe_.negotiated, std::move(io),
                              [this](std::unique_ptr<Connection> control) { on_open(std::move(control)); });
}

void PipeCore::on_open(std::unique_ptr<Connection> control) {
  pipe_.engine.dispose(std::move(setup_));
  pipe_.engine.cancel_timer(timer_);
  state_ = State::kOpen;
  was_open_ = true;
  if (const std::string worker = fmt::format("worker \"{}\"", pipe_.negotiated.peer_name);
      !pipe_.negotiated.peer_name.empty() && !pipe_.label.starts_with(worker)) {
    pipe_.label = pipe_.negotiated.dialling() ? fmt::format("{} at {}", worker, pipe_.label) : worker;
  }
  pipe_.engine.log(LogLevel::kInfo,
                   fmt::format("connected to {} over {}", pipe_.label, pipe_.negotiated.transport->name()));
  channels_.start();
  sender_.open();
  pipe_.link.attach(std::move(control));
  heartbeat_.start([this] { on_silence(); });
  sink_->on_open(*this);
}

void PipeCore::on_setup_failed(const Error& error) {
  const std::string url = std::exchange(fallback_url_, {});
  if (!url.empty() && error.kind() == ErrorKind::kPeerLost && !fell_silent_ && setup_->turns() == 0) {
    pipe_.engine.cancel_timer(timer_);
    setup_->close();
    pipe_.engine.dispose(std::move(setup_));
    return dial(transport_for(*pipe_.context, url), Url::parse(url).address, peer_name(), sink_);
  }
  const Error reason(error.kind(), fmt::format("cannot reach {}: {}", pipe_.label, error.what()));
  // Nobody is waiting for a pipe that was never accepted, so only the log can tell.
  if (!pipe_.negotiated.dialling())
    pipe_.engine.log(error.kind() == ErrorKind::kPeerLost ? LogLevel::kDebug : LogLevel::kWarning,
                     reason.what());
  end(reason);
}

void PipeCore::on_silence() {
  fell_silent_ = true;
  const PeerLost reason(
      fmt::format("no sign of life for {:g} s (peer_timeout_s); it is frozen, or the network is cut",
                  std::chrono::duration<double>(pipe_.config.peer_timeout).count()));
  state_ == State::kOpen ? on_broken(reason) : on_setup_failed(reason);
}

void PipeCore::on_frame(const FrameHeader& header, Bytes body) {
  // A send that an earlier frame completed must succeed, even if this frame ends the pipe.
  pipe_.completions->run();
  if (header.type == FrameType::kGoodbye) return end(Closed(pipe_.label + " closed the pipe"));
  if (state_ != State::kOpen) return;
  switch (header.type) {
    case FrameType::kMessage:
      return sink_->on_message(*this, receiver_.on_message(body));
    case FrameType::kStart:
    case FrameType::kCancel:
      return receiver_.on_start_or_cancel(header, body);
    case FrameType::kCredit:
      return sender_.on_credit(body);
    case FrameType::kHeartbeat:
      return heartbeat_.on_heartbeat(body);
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
  pipe_.completions->run();
  fail(error);
}

void PipeCore::fail(const Error& error) {
  const bool invalid = error.kind() == ErrorKind::kInvalidMessage;
  const Error reason(invalid ? error.kind() : ErrorKind::kPeerLost,
                     fmt::format(fmt::runtime(invalid ? "{} broke the protocol: {}" : "peer lost: {}: {}"),
                                 pipe_.label, error.what()));
  if (state_ == State::kOpen) {
    ++pipe_.metrics.pipes_lost;
    pipe_.engine.log(invalid || fell_silent_ ? LogLevel::kWarning : LogLevel::kInfo, reason.what());
  }
  end(reason);
}

void PipeCore::close(const Error& reason) {
  if (state_ == State::kSettingUp) return end(reason);
  if (state_ != State::kOpen) return;
  state_ = State::kLingering;
  pipe_.link.end_batch();
  abort(reason);
  pipe_.link.send(FrameType::kGoodbye);
  linger();
}

void PipeCore::linger() {
  timer_ = pipe_.engine.start_timer(kLinger, [this, before = pipe_.link.delivered()] {
    if (pipe_.link.delivered() > before) return linger();
    if (before + sizeof(FrameHeader) < pipe_.link.queued()) {
      pipe_.engine.log(LogLevel::kWarning,
                       pipe_.label + " has stopped reading; the last messages to it may be lost");
    }
    end(Closed("the pipe was closed"));
  });
}

void PipeCore::abort(const Error& reason) {
  heartbeat_.stop();
  std::shared_ptr<Sink> sink = std::move(sink_);
  // The sink first, so that it can fail its calls with an error of its own before their sends fail.
  sink->on_closed(*this, reason);
  pipe_.engine.dispose(std::move(sink));
  pipe_.closed = reason;
  sender_.abort(reason);
  receiver_.abort(reason);
  channels_.abort(reason);
}

void PipeCore::end(const Error& reason) {
  const State before = std::exchange(state_, State::kEnded);
  if (before == State::kEnded) return;
  // Sends whose batch was written since the last poll have succeeded.
  sender_.on_flushed();
  if (before != State::kLingering) abort(reason);
  pipe_.engine.cancel_timer(timer_);
  if (setup_) setup_->close();
  pipe_.engine.dispose(std::move(setup_));
  pipe_.link.close();
  channels_.release();
  if (pipe_.negotiated.listener) pipe_.negotiated.listener->remove_user();
  pipe_.context->forget(*this);
}

PeerMetrics PipeCore::metrics() const {
  PeerMetrics now = pipe_.metrics;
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
  info.peer = pipe_.label;
  if (was_open_) info.transport = pipe_.negotiated.transport->name();
  channels_.describe(info);
  return info;
}

}  // namespace tensorway::detail
