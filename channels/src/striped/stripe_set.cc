#include "striped/stripe_set.h"

#include <sys/eventfd.h>

#include <cerrno>

namespace tensorway::channels {
namespace {

/// A tick is an eighth of the shorter `peer_timeout` of the two ends, within these bounds.
constexpr int kTicksPerTimeout = 8;
constexpr std::chrono::microseconds kShortestTick = std::chrono::milliseconds(10);
constexpr std::chrono::microseconds kLongestTick = std::chrono::seconds(1);
constexpr std::size_t kIdleTicksBeforeClosing = 4;
/// Added to `peer_timeout`, so that a frozen peer is reported as such by the control connection.
constexpr std::size_t kGraceTicks = 3;

}  // namespace

StripeSet::StripeSet(ChannelHost& host, std::shared_ptr<IoThreadPool> pool, std::size_t limit,
                     std::shared_ptr<BulkJobs> jobs, Task on_report)
    : host_(host),
      engine_(host.engine()),
      pool_(std::move(pool)),
      jobs_(std::move(jobs)),
      on_report_(std::move(on_report)),
      limit_(limit),
      tick_(
          std::min<std::chrono::microseconds>(host.config().peer_timeout / kTicksPerTimeout, kLongestTick)) {}

void StripeSet::open() {
  StripedMessage{StripedMessage::Kind::kSettings, static_cast<std::uint64_t>(tick_.count()), limit_}.send(
      host_);
  request_stripe();
}

void StripeSet::begin_transfer() {
  ++transfers_;
  idle_ticks_ = 0;
  grow();
  keep_ticking();
}

void StripeSet::wake() {
  for (const auto& stripe : stripes_) stripe->wake();
}

void StripeSet::on_control(const StripedMessage& message) {
  using enum StripedMessage::Kind;
  const bool from_leader = !host_.dialled();
  if (message.kind == kSettings) {
    tick_ = std::chrono::microseconds(
        std::clamp<std::uint64_t>(message.subject, kShortestTick.count(), tick_.count()));
    limit_ = std::clamp<std::size_t>(message.count, 1, limit_);
    engine_.cancel_timer(timer_);
    keep_ticking();
  } else if (message.kind == kLagging) {
    for (const auto& stripe : stripes_) stripe->excuse_silence();
  } else if (message.kind == kOpenStripe && from_leader) {
    if (!try_request_stripe()) StripedMessage{kNoStripe}.send(host_);
  } else if (message.kind == kNoStripe && !from_leader && opening_ && channel_open_) {
    opening_ = false;
    growth_paused_ = true;
  } else if (message.kind == kCloseStripes && from_leader && !opening_) {
    retire_stripes();
    drop_retired_stripes();
    StripedMessage{kStripesClosed}.send(host_);
  } else if (message.kind == kStripesClosed && !retired_.empty()) {
    drop_retired_stripes();
  } else {
    throw InvalidMessage("it opens or closes stripes out of turn");
  }
}

void StripeSet::request_stripe() {
  if (!doorbell_) {
    auto doorbell = std::make_shared<Fd>(Fd::open([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }));
    if (!*doorbell) throw Overloaded(describe_errno(errno) + " at one end; close some, or raise ulimit -n");
    doorbell_watch_ =
        std::make_unique<FdWatch>(engine_, doorbell->get(), FdWatch::Heat::kHot, [this](Readiness) {
          eventfd_t ignored = 0;
          eventfd_read(doorbell_->get(), &ignored);
          on_report_();
        });
    doorbell_watch_->want({.read = true});
    doorbell_ = std::move(doorbell);
  }
  host_.open_side("", Transport::Load::kBulk,
                  [this](std::unique_ptr<Connection> connection) { add_stripe(std::move(connection)); });
  opening_ = true;
}

bool StripeSet::try_request_stripe() {
  // However many pipes are busy, each gets one stripe, and together they get few more.
  const bool room = stripes_.empty() || pool_->stripes() < std::max(pool_->enough_stripes(), limit_);
  return !opening_ && stripes_.size() < limit_ && room &&
         !attempt(ErrorKind::kOverloaded, [this] { request_stripe(); });
}

void StripeSet::grow() {
  if (host_.dialled() && transfers_ > 0 && !growth_paused_ && try_request_stripe())
    StripedMessage{StripedMessage::Kind::kOpenStripe}.send(host_);
}

void StripeSet::add_stripe(std::unique_ptr<Connection> connection) {
  if (!std::exchange(opening_, false)) {
    connection->close();
    throw InvalidMessage("it opens a stripe that it has declined");
  }
  std::shared_ptr<IoThread> thread;
  const Failure no_thread = attempt(ErrorKind::kOverloaded, [&] {
    if (connection->descriptor() >= 0) thread = pool_->least_busy();
  });
  if (no_thread) {
    engine_.log(LogLevel::kWarning,
                std::string("cannot start an I/O thread, so a stripe goes without: ") + no_thread->what());
  }
  stripes_.push_back(std::make_shared<Stripe>(engine_, std::move(connection), jobs_, doorbell_));
  stripes_.back()->start(std::move(thread));
  if (!std::exchange(channel_open_, true)) host_.opened(std::nullopt);
  grow();
  keep_ticking();
}

void StripeSet::retire_stripes() {
  for (const auto& stripe : std::exchange(stripes_, {})) retired_.emplace_back(stripe)->retire();
  doorbell_watch_.reset();
  engine_.dispose(std::move(doorbell_));
}

void StripeSet::drop_retired_stripes() {
  for (std::shared_ptr<Stripe>& stripe : std::exchange(retired_, {})) {
    stripe->stop();
    engine_.dispose(std::move(stripe));
  }
}

void StripeSet::abort() {
  engine_.cancel_timer(timer_);
  retire_stripes();
  for (const auto& stripe : retired_) stripe->stop();
}

void StripeSet::keep_ticking() {
  if (timer_.serial == 0) timer_ = engine_.start_timer(tick_, [this] { tick(); });
}

// The control connection's heartbeats say nothing of a stripe, which a firewall may cut alone. Ticks are
// counted and not the time, so that a process which was itself frozen blames nobody.
void StripeSet::tick() {
  timer_ = {};
  const std::size_t patience = static_cast<std::size_t>(host_.config().peer_timeout / tick_) + kGraceTicks;
  if (std::ranges::any_of(stripes_, &Stripe::lagging)) {
    for (const auto& stripe : stripes_) stripe->excuse_silence();
    StripedMessage{StripedMessage::Kind::kLagging}.send(host_);
  }
  for (const auto& stripe : stripes_) {
    if (stripe->beat() >= patience && transfers_ > 0)
      return host_.fail(PeerLost("a connection for tensors has delivered nothing within peer_timeout_s"));
  }
  for (const auto& stripe : retired_) stripe->beat();
  starved_ticks_ = transfers_ > 0 && stripes_.empty() ? starved_ticks_ + 1 : 0;
  if (starved_ticks_ > static_cast<std::size_t>(host_.config().connect_timeout / tick_)) {
    return host_.fail(
        PeerLost("no connection for tensors has opened within connect_timeout_s; check the firewall, and "
                 "ulimit -n at both ends"));
  }
  growth_paused_ = false;
  grow();

  idle_ticks_ = transfers_ > 0 || opening_ ? 0 : idle_ticks_ + 1;
  if (host_.dialled() && idle_ticks_ > kIdleTicksBeforeClosing && !stripes_.empty() && retired_.empty()) {
    retire_stripes();
    StripedMessage{StripedMessage::Kind::kCloseStripes}.send(host_);
  }
  if (!stripes_.empty() || !retired_.empty() || transfers_ > 0) keep_ticking();
}

}  // namespace tensorway::channels
