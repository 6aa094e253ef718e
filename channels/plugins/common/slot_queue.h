#pragma once

#include <bit>

#include "tensorway/backend/transfer_table.h"

namespace tensorway::channels {

/// Hands out the slots of a staging buffer, first come, first served. A transfer asks for its next slot when
/// it has got the last, so transfers take turns. Owned by the progress lock.
class SlotQueue {
 public:
  /// Enough for the copy in, the way to the peer and the copy out to overlap.
  static constexpr std::size_t kSlots = 4;

  /// Calls `use` with the index of a free slot, now or later, unless the transfer has ended by then.
  void request(std::shared_ptr<TransferState> transfer, Callback<void(std::size_t)> use) {
    waiting_.emplace_back(std::move(transfer), std::move(use));
    grant();
  }

  void release(std::size_t slot) {
    free_ |= 1U << slot;
    grant();
  }

  [[nodiscard]] bool idle() const { return std::popcount(free_) == kSlots; }

 private:
  void grant() {
    while (free_ != 0 && !waiting_.empty()) {
      const auto [transfer, use] = std::move(waiting_.front());
      waiting_.pop_front();
      if (!transfer->live()) continue;
      const std::size_t slot = std::countr_zero(free_);
      free_ &= ~(1U << slot);
      use(slot);
    }
  }

  /// One bit for each slot.
  unsigned free_ = (1U << kSlots) - 1;
  detail::Deque<std::pair<std::shared_ptr<TransferState>, Callback<void(std::size_t)>>> waiting_;
};

}  // namespace tensorway::channels
