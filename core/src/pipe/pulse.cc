#include "pipe/pulse.h"

namespace tensorway::detail {
namespace {

/// What an end keeps to without being asked.
constexpr std::chrono::milliseconds kSlowestPulse{1000};
constexpr std::chrono::milliseconds kFastestPulse{10};
constexpr int kBeatsPerTimeout = 8;

}  // namespace

Pulse::Pulse(Engine& engine, FrameLink& link, Clock::duration timeout)
    : engine_(engine),
      link_(link),
      timeout_(timeout),
      needed_(
          std::min(kSlowestPulse, std::chrono::ceil<std::chrono::milliseconds>(timeout / kBeatsPerTimeout))),
      interval_(needed_) {}

void Pulse::start(Task on_silence) {
  on_silence_ = std::move(on_silence);
  if (needed_ < kSlowestPulse) beat();
  schedule();
}

void Pulse::on_heartbeat(Bytes body) {
  const auto asked =
      std::max(kFastestPulse, std::chrono::milliseconds(WireReader(body).get<std::uint32_t>()));
  if (asked >= interval_) return;
  interval_ = asked;
  stop();
  schedule();
}

void Pulse::schedule() {
  // On the clock's own beat, so that all of a process's pipes share one wake-up.
  const Clock::duration wait = interval_ - Clock::now().time_since_epoch() % interval_;
  timer_ = engine_.start_timer(wait, [this, wait] { tick(wait); });
}

void Pulse::tick(Clock::duration waited) {
  const bool heard = std::exchange(received_, link_.received()) != link_.received();
  silence_ = heard ? Clock::duration() : silence_ + waited;
  if (silence_ >= timeout_) return on_silence_();
  // Bytes that still wait to be written will do as well, and a peer that does not read must not make more.
  if (link_.queued() == queued_ && link_.flushed() == queued_) beat();
  queued_ = link_.queued();
  schedule();
}

void Pulse::beat() {
  link_.send(FrameType::kHeartbeat, 0, bytes_of(static_cast<std::uint32_t>(needed_.count())));
}

}  // namespace tensorway::detail
