#pragma once

#include <algorithm>
#include <climits>

#include "tensorway/backend/channel.h"

namespace tensorway::channels {

/// The most that one step copies: long enough to hide its overhead, short enough that small messages get a
/// turn every 100 µs or so.
inline constexpr std::size_t kStepBytes = std::size_t{1} << 20;

/// How far a transfer has got through its ranges.
class Cursor {
 public:
  Cursor() = default;
  explicit Cursor(Ranges ranges) : rest_(ranges), remaining_(total_size(ranges)) {}

  /// In bytes.
  [[nodiscard]] std::size_t remaining() const { return remaining_; }
  /// The ranges that are not yet taken in full.
  [[nodiscard]] Ranges rest() const { return rest_; }

  /// Appends the next pieces, up to `most_bytes` and `most_pieces`, and returns their size.
  std::size_t take(std::size_t most_bytes, std::size_t most_pieces, detail::Vector<iovec>& pieces) {
    std::size_t taken = 0;
    for (; !rest_.empty() && taken < most_bytes && most_pieces > 0; --most_pieces) {
      const std::size_t size = std::min(rest_.front().size - offset_, most_bytes - taken);
      pieces.push_back({rest_.front().data + offset_, size});
      taken += size;
      offset_ += size;
      if (offset_ < rest_.front().size) continue;
      rest_ = rest_.subspan(1);
      offset_ = 0;
    }
    remaining_ -= taken;
    return taken;
  }

 private:
  Ranges rest_;
  std::size_t offset_ = 0;
  std::size_t remaining_ = 0;
};

/// Copies consecutive bytes from `source` into the pieces.
inline void scatter(const std::byte* source, std::span<const iovec> pieces) {
  for (const auto& [base, size] : pieces) std::memcpy(base, std::exchange(source, source + size), size);
}

}  // namespace tensorway::channels
