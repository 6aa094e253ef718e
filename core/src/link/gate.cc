#include "link/gate.h"

#include <fmt/format.h>

#include <algorithm>

namespace tensorway::detail {
namespace {

using namespace std::chrono_literals;

/// Bounds the descriptors and memory that strangers can tie up.
constexpr std::size_t kMostKnocks = 128;
/// When the gate is full, a handshake older than this makes way; a real one takes a round trip.
constexpr Clock::duration kPatienceWhenFull = 1s;
/// Once one has had to, this is a flood, and real peers queue behind it in the kernel. A connection that has
/// not even opened then gets only this long, so that the kernel's 4,096 are worked off in seconds.
constexpr Clock::duration kPatienceInFlood = 100ms;
/// The event loop keeps the lock for as long as connections come and go, and their descriptors are closed
/// only after it. So accepting stops for a turn after this many.
constexpr std::size_t kBurst = 32;
constexpr Clock::duration kPause = 20ms;
constexpr Clock::duration kWarningInterval = 10s;

}  // namespace

Gate::Gate(Engine& engine, const Config& config, const Transport& transport,
           std::unique_ptr<Acceptor> acceptor)
    : engine_(engine),
      config_(config),
      transport_(transport),
      acceptor_(std::move(acceptor)),
      address_(acceptor_->address()) {
  acceptor_->start(engine, [this] { on_ready(); });
}

Token Gate::invite(OnSide on_side) {
  return invited_.emplace(random_nonce(), std::move(on_side)).first->first;
}

void Gate::remove_user() {
  if (--users_ > 0) return;
  engine_.cancel_timer(resume_);
  while (!knocks_.empty()) dismiss(knocks_.begin());
  acceptor_->close();
  engine_.dispose(std::move(acceptor_));
  engine_.dispose(shared_from_this());
}

bool Gate::make_way() {
  const Clock::time_point now = Clock::now();
  const auto stale = std::ranges::find_if(knocks_, [&](const Knock& knock) {
    const bool suspect = now < flooded_until_ && knock.dialogue->transcript.empty();
    return now - knock.began >= (suspect ? kPatienceInFlood : kPatienceWhenFull);
  });
  if (stale == knocks_.end()) return false;
  flooded_until_ = now + kPatienceWhenFull;
  dismiss(stale);
  return true;
}

void Gate::on_ready() {
  if (knocks_.size() >= kMostKnocks && !make_way()) return pause(kPause);
  try {
    if (std::unique_ptr<Connection> connection = acceptor_->accept()) greet(std::move(connection));
    starved_ = false;
    if (++accepted_ % kBurst == 0) pause({});
  } catch (const Error& error) {
    if (!std::exchange(starved_, true)) {
      engine_.log(LogLevel::kWarning,
                  fmt::format("cannot accept on {}://{}: {}", transport_.name(), address_, error.what()));
    }
    pause(kPause);
  }
}

void Gate::pause(Clock::duration time) {
  acceptor_->pause(true);
  engine_.cancel_timer(resume_);
  resume_ = engine_.start_timer(time, [this] { acceptor_->pause(false); });
}

void Gate::greet(std::unique_ptr<Connection> connection) {
  const auto knock = knocks_.insert(knocks_.end(), {nullptr, Clock::now()});
  auto on_failure = [this, knock, from = connection->peer_address()](const Error& error) {
    // Health checks and port scans are routine; a peer that is set up wrongly is not.
    const bool warn = error.kind() == ErrorKind::kInvalidArgument && Clock::now() >= next_warning_;
    if (warn) next_warning_ = Clock::now() + kWarningInterval;
    engine_.log(warn ? LogLevel::kWarning : LogLevel::kDebug,
                fmt::format("refused a connection from {}: {}", from, error.what()));
    dismiss(knock);
  };
  knock->dialogue = std::make_shared<Dialogue>(engine_, std::move(connection), config_.connect_timeout,
                                               std::move(on_failure));
  accept_handshake(
      *knock->dialogue, config_.secret, [this](const Token& token) { return judge(token); },
      [this, knock](const Token& token) { admit(knock, token); });
}

Verdict Gate::judge(const Token& token) const {
  if (token != Token{}) return invited_.contains(token) ? Verdict::kWelcome : Verdict::kNotExpected;
  if (!on_pipe_) return Verdict::kNotExpected;
  return full_ && full_() ? Verdict::kFull : Verdict::kWelcome;
}

void Gate::admit(Knocks::iterator knock, const Token& token) {
  if (judge(token) != Verdict::kWelcome) return dismiss(knock);
  const std::shared_ptr<Dialogue> dialogue = std::move(knock->dialogue);
  knocks_.erase(knock);
  engine_.dispose(dialogue);
  if (token == Token{}) return on_pipe_(dialogue);
  invited_.extract(token).mapped()(dialogue->release());
}

void Gate::dismiss(Knocks::iterator knock) {
  knock->dialogue->close();
  engine_.dispose(std::move(knock->dialogue));
  knocks_.erase(knock);
}

std::shared_ptr<Dialogue> dial_side(Engine& engine, const Config& config, const Transport& transport,
                                    std::string_view address, Transport::Load load, const Token& token,
                                    Gate::OnSide on_side, Callback<void(const Error&)> on_failure) {
  auto dialogue = std::make_shared<Dialogue>(engine, transport.connect(engine, address, load),
                                             config.connect_timeout, std::move(on_failure));
  dial_handshake(*dialogue, config.secret, token,
                 [&dialogue = *dialogue, on_side = std::move(on_side)] { on_side(dialogue.release()); });
  return dialogue;
}

}  // namespace tensorway::detail
