#pragma once

#include <array>

#include "packing.h"

namespace tensorway::rpc::detail {

/// Counts one worker's calls, posts and handlers, so that a barrier can tell when they are over. Owned by the
/// progress lock.
///
/// Each belongs to a phase. Reaching a `sync` switches the worker to the other phase, so that the barrier
/// does not wait for later calls; what a handler sends stays in the phase of its request. Two phases are
/// enough, since a barrier empties one before any worker can return to it.
class Activity {
 public:
  /// A set of phases.
  using Phases = std::array<bool, 2>;

  void begin(std::uint8_t phase) {
    ++begun_[phase];
    ++open_[phase];
  }

  void end(std::uint8_t phase) {
    --open_[phase];
    if (waiter_.pending() && quiet(awaited_)) waiter_.succeed();
  }

  [[nodiscard]] bool quiet(Phases phases) const { return sum(open_, phases) == 0; }
  [[nodiscard]] std::uint64_t begun(Phases phases) const { return sum(begun_, phases); }

  /// For one waiter at a time, while it is not quiet.
  Future<void> when_quiet(Engine& engine, Phases phases) {
    wake();
    awaited_ = phases;
    waiter_ = Promise<void>(engine);
    return waiter_.future();
  }

  void wake() { waiter_.succeed(); }

 private:
  static std::uint64_t sum(const std::array<std::uint64_t, 2>& counts, Phases phases) {
    return (phases[0] ? counts[0] : 0) + (phases[1] ? counts[1] : 0);
  }

  std::array<std::uint64_t, 2> begun_{};
  std::array<std::uint64_t, 2> open_{};
  Phases awaited_{};
  Promise<void> waiter_;
};

}  // namespace tensorway::rpc::detail
