#include "link/auth_listener.h"

#include <fmt/format.h>

#include <algorithm>

namespace tensorway::detail {
namespace {

using namespace std::chrono_literals;

/// Bounds the descriptors and memory that unauthenticated peers can tie up.
constexpr std::size_t kMaxPendingHandshakes = 128;
/// At that limit, a handshake of this age is dropped for a new connection. A real one takes a few round
/// trips.
constexpr Clock::duration kHandshakeTimeWhenFull = 1s;
/// For a while after such a drop, a peer that has not sent its opening gets only this long. Real peers wait
/// behind a flood in the kernel's queue, whose 4,096 entries are then worked off in seconds.
constexpr Clock::duration kOpeningTimeInFlood = 100ms;
/// Accepting pauses after this many connections, so that the event loop releases the lock. Only then are the
/// descriptors of refused connections closed.
constexpr std::size_t kAcceptsPerTurn = 32;
constexpr Clock::duration kAcceptRetryDelay = 20ms;
constexpr Clock::duration kWarningInterval = 10s;

}  // namespace

AuthListener::AuthListener(Engine& engine, const Config& config, const Transport& transport,
                           std::unique_ptr<Acceptor> acceptor)
    : engine_(engine),
      config_(config),
      transport_(transport),
      acceptor_(std::move(acceptor)),
      address_(acceptor_->address()) {
  acceptor_->start(engine, [this] { on_ready(); });
}

void AuthListener::remove_user() {
  if (--users_ > 0) return;
  engine_.cancel_timer(resume_timer_);
  while (!pending_.empty()) drop(pending_.begin());
  acceptor_->close();
  engine_.dispose(std::move(acceptor_));
  engine_.dispose(shared_from_this());
  if (port_listener) port_listener->remove_user();
}

bool AuthListener::evict_stale() {
  const Clock::time_point now = Clock::now();
  const auto stale = std::ranges::find_if(pending_, [&](const PendingHandshake& handshake) {
    const bool silent_in_flood = now < flooded_until_ && handshake.io->transcript.bytes().empty();
    return now - handshake.began >= (silent_in_flood ? kOpeningTimeInFlood : kHandshakeTimeWhenFull);
  });
  if (stale == pending_.end()) return false;
  flooded_until_ = now + kHandshakeTimeWhenFull;
  drop(stale);
  return true;
}

void AuthListener::on_ready() {
  if (pending_.size() >= kMaxPendingHandshakes && !evict_stale()) return pause(kAcceptRetryDelay);
  try {
    if (std::unique_ptr<Connection> connection = acceptor_->accept()) start_handshake(std::move(connection));
    if (++accepted_ % kAcceptsPerTurn == 0) pause({});
  } catch (const Error& error) {
    log(true, fmt::format("cannot accept on {}://{}: {}", transport_.name(), address_, error.what()));
    pause(kAcceptRetryDelay);
  }
}

void AuthListener::log(bool important, std::string text) {
  const bool warn = important && Clock::now() >= next_warning_;
  if (warn) next_warning_ = Clock::now() + kWarningInterval;
  engine_.log(warn ? LogLevel::kWarning : LogLevel::kDebug, std::move(text));
}

void AuthListener::pause(Clock::duration time) {
  acceptor_->pause(true);
  engine_.cancel_timer(resume_timer_);
  resume_timer_ = engine_.start_timer(time, [this] { acceptor_->pause(false); });
}

void AuthListener::start_handshake(std::unique_ptr<Connection> connection) {
  const auto handshake = pending_.insert(pending_.end(), {nullptr, Clock::now()});
  auto on_failure = [this, handshake, from = connection->peer_address()](const Error& error) {
    // Health checks and port scans are routine; a peer that is set up wrongly is not.
    log(error.kind() == ErrorKind::kInvalidArgument,
        fmt::format("refused a connection from {}: {}", from, error.what()));
    drop(handshake);
  };
  handshake->io = std::make_shared<HandshakeIo>(engine_, std::move(connection), config_.connect_timeout,
                                                std::move(on_failure));
  accept_handshake(
      *handshake->io, config_, [this](const Token& token) { return check(token); },
      [this, handshake](const Token& token) { hand_on(handshake, token); });
}

AuthStatus AuthListener::check(const Token& token) const {
  if (token != Token{}) return invited_.contains(token) ? AuthStatus::kAccepted : AuthStatus::kNotExpected;
  if (!on_pipe) return AuthStatus::kNotExpected;
  return backlog_full() ? AuthStatus::kBacklogFull : AuthStatus::kAccepted;
}

void AuthListener::hand_on(Pending handshake, const Token& token) {
  // The answer may have changed while the reply was being written.
  if (check(token) != AuthStatus::kAccepted) return drop(handshake);
  const std::shared_ptr<HandshakeIo> io = std::move(handshake->io);
  pending_.erase(handshake);
  engine_.dispose(io);
  token == Token{} ? on_pipe(io) : invited_.extract(token).mapped()(io->release());
}

void AuthListener::drop(Pending handshake) {
  handshake->io->close();
  engine_.dispose(std::move(handshake->io));
  pending_.erase(handshake);
}

std::shared_ptr<HandshakeIo> dial_side(Engine& engine, const Config& config, const Transport& transport,
                                       std::string_view address, Transport::Load load, const Token& token,
                                       AuthListener::OnSide on_side,
                                       Callback<void(const Error&)> on_failure) {
  auto io = std::make_shared<HandshakeIo>(engine, transport.connect(engine, address, load),
                                          config.connect_timeout, std::move(on_failure));
  dial_handshake(*io, config.secret, token,
                 [&io = *io, on_side = std::move(on_side)] { on_side(io.release()); });
  return io;
}

}  // namespace tensorway::detail
