#pragma once

#include <algorithm>

#include "protocol.h"

namespace tensorway::rpc::detail {

/// An open group has no `sync`. There a worker's own calls stay in epoch 0, and those of others count as
/// this.
inline constexpr Epoch kOthersEpoch = 1;

/// Counts one worker's calls, posts and handlers, so that a barrier can tell when they are over. Owned by the
/// progress lock.
///
/// Each belongs to an epoch: its sender's, or for what a handler sends, that of the handler's request. A
/// `sync` starts a new epoch and waits only for those before a cut, so that later calls do not hold it up.
class WorkCounter {
 public:
  void begin(Epoch epoch) {
    ++in_flight_[epoch];
    earliest_begun_ = std::min(earliest_begun_, epoch);
  }

  void end(Epoch epoch) {
    if (const auto found = in_flight_.find(epoch); --found->second == 0) in_flight_.erase(found);
    if (waiter_.pending() && idle(awaited_cutoff_)) waiter_.succeed();
  }

  [[nodiscard]] bool idle(Epoch cutoff) const {
    return in_flight_.empty() || in_flight_.begin()->first >= cutoff;
  }

  /// Whether anything before the cut has begun since the last time that this was asked.
  bool take_had_work(Epoch cutoff) { return std::exchange(earliest_begun_, kAllEpochs) < cutoff; }

  /// For one waiter at a time, while it is not quiet.
  Future<void> when_idle(Engine& engine, Epoch cutoff) {
    wake();
    awaited_cutoff_ = cutoff;
    waiter_ = Promise<void>(engine);
    return waiter_.future();
  }

  void wake() { waiter_.succeed(); }

  /// Of what this worker's own threads send now.
  Epoch current_epoch = 0;

 private:
  Map<Epoch, std::size_t> in_flight_;
  Epoch earliest_begun_ = kAllEpochs;
  Epoch awaited_cutoff_ = 0;
  Promise<void> waiter_;
};

}  // namespace tensorway::rpc::detail
