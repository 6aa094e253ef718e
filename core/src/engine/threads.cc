#include "engine/threads.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>

namespace tensorway::detail {
namespace {

using namespace std::chrono_literals;

/// A peer on a core of its own answers a small message well within this.
constexpr Clock::duration kSpinWithoutYield = 30us;
/// A yield that takes longer let another thread run.
constexpr Clock::duration kEmptyYield = 3us;
/// One that takes longer still gave a whole time slice to a thread that computes.
constexpr Clock::duration kLostTimeSlice = 1ms;
constexpr Clock::duration kLongestAbstinence = 50ms;
/// Sparse traffic gets this fraction of the spinning that dense traffic does.
constexpr int kImpatience = 8;

}  // namespace

void Parker::park(Clock::time_point until) {
  std::uint32_t empty = kEmpty;
  if (state_.compare_exchange_strong(empty, kParked)) {
    const auto seconds = std::chrono::floor<std::chrono::seconds>(until.time_since_epoch());
    const timespec absolute{seconds.count(), (until.time_since_epoch() - seconds).count()};
    syscall(SYS_futex, &state_, FUTEX_WAIT_BITSET_PRIVATE, kParked,
            until == Clock::time_point::max() ? nullptr : &absolute, nullptr, FUTEX_BITSET_MATCH_ANY);
  }
  state_.exchange(kEmpty);
}

void Parker::unpark() {
  if (state_.exchange(kWoken) == kParked) syscall(SYS_futex, &state_, FUTEX_WAKE_PRIVATE, 1);
}

bool Backoff::spent(Clock::time_point now) const {
  const Clock::duration allowed = engine_.patient_ ? engine_.spin_ : engine_.spin_ / kImpatience;
  return now - since_ >= allowed || now < engine_.no_spin_until_.load(std::memory_order_relaxed);
}

void Backoff::give_up() {
  engine_.patient_ = false;
  engine_.vain_spin_began_ = since_;
}

void Backoff::pause(Clock::time_point now) {
  // Locking again at once would starve a thread that wants to send.
  for (int i = 0; i < 64 && engine_.contenders_.load(std::memory_order_relaxed) > 0; ++i) relax_cpu();
  const bool contended = engine_.contenders_.load(std::memory_order_relaxed) > 0;
  if (!contended && now - since_ < kSpinWithoutYield && !engine_.crowded_.load(std::memory_order_relaxed)) {
    return relax_cpu();
  }

  const Clock::time_point before = Clock::now();
  sched_yield();
  const Clock::duration away = Clock::now() - before;
  // The thread that got the core may be the very one whose answer we wait for.
  engine_.crowded_.store(away > kEmptyYield, std::memory_order_relaxed);
  // A sleeper preempts a computing thread when its message comes, but a spinner waits for its turn.
  if (away > kLostTimeSlice) {
    engine_.no_spin_until_.store(before + away + std::min(4 * away, kLongestAbstinence),
                                 std::memory_order_relaxed);
  }
}

}  // namespace tensorway::detail
