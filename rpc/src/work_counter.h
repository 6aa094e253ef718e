#pragma once

#include <algorithm>

#include "protocol.h"

namespace tensorway::rpc::detail {

/// An open group has no `sync`, and uses epochs only to tell two kinds of work apart: a worker's own calls
/// are in epoch 0, and the requests of other workers in this one.
inline constexpr Epoch kOthersEpoch = 1;

/// Counts one worker's unfinished calls and handlers, so that a barrier can tell when they are over. Owned by
/// the progress lock.
///
/// Each belongs to an epoch: its sender's current one, or for what a handler sends, that of the handler's
/// request. A `sync` starts a new epoch, its cutoff, and waits only for earlier epochs, so that later calls
/// do not hold it up.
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

  /// Whether all work of the epochs before `cutoff` has ended.
  [[nodiscard]] bool idle(Epoch cutoff) const {
    return in_flight_.empty() || in_flight_.begin()->first >= cutoff;
  }

  /// Whether any work of an epoch before `cutoff` has begun since the last call of this method.
  bool take_had_work(Epoch cutoff) { return std::exchange(earliest_begun_, kAllEpochs) < cutoff; }

  /// Succeeds once `idle(cutoff)`, which must be false now. A later call, or `wake`, ends the wait early.
  Future<void> when_idle(Engine& engine, Epoch cutoff) {
    wake();
    awaited_cutoff_ = cutoff;
    waiter_ = Promise<void>(engine);
    return waiter_.future();
  }

  void wake() { waiter_.succeed(); }

  /// The epoch of the messages that this worker sends now, outside handlers.
  Epoch current_epoch = 0;

 private:
  Map<Epoch, std::size_t> in_flight_;
  Epoch earliest_begun_ = kAllEpochs;
  Epoch awaited_cutoff_ = 0;
  Promise<void> waiter_;
};

}  // namespace tensorway::rpc::detail
