#include "pipe/heartbeat.h"

namespace tensorway::detail {
namespace {

/// An end sends heartbeats at least this often, without being asked.
constexpr std::chrono::milliseconds kLongestInterval{1000};
constexpr std::chrono::milliseconds kShortestInterval{10};
constexpr int kBeatsPerTimeout = 8;

}  // namespace

Heartbeat::Heartbeat(Engine& engine, FrameLink& link, Clock::duration timeout)
    : engine_(engine),
      link_(link),
      timeout_(timeout),
      needed_(std::min(kLongestInterval,
                       std::chrono::ceil<std::chrono::milliseconds>(timeout / kBeatsPerTimeout))),
      interval_(needed_) {}

void Heartbeat::start(Task on_silence) {
  on_silence_ = std::move(on_silence);
  if (needed_ < kLongestInterval) beat();
  schedule();
}

void Heartbeat::on_heartbeat(Bytes body) {
  const auto asked =
      std::max(kShortestInterval, std::chrono::milliseconds(WireReader(body).get<std::uint32_t>()));
  if (asked >= interval_) return;
  interval_ = asked;
  stop();
  schedule();
}

void Heartbeat::schedule() {
  // At a multiple of the interval, so that all of a process's pipes share one wake-up.
  const Clock::duration wait = interval_ - Clock::now().time_since_epoch() % interval_;
  timer_ = engine_.start_timer(wait, [this, wait] { tick(wait); });
}

void Heartbeat::tick(Clock::duration waited) {
  const bool heard = std::exchange(received_, link_.received()) != link_.received();
  silence_ = heard ? Clock::duration() : silence_ + waited;
  if (silence_ >= timeout_) return on_silence_();
  // No heartbeat while bytes wait to be written: a peer that does not read must not make the queue grow.
  if (link_.queued() == queued_ && link_.flushed() == queued_) beat();
  queued_ = link_.queued();
  schedule();
}

void Heartbeat::beat() {
  link_.send(FrameType::kHeartbeat, 0, bytes_of(static_cast<std::uint32_t>(needed_.count())));
}

}  // namespace tensorway::detail
