#pragma once

#include <algorithm>

#include "tensorway/backend/channel.h"

namespace tensorway::ucx {

/// Long enough to hide a message's overhead, short enough that other transfers soon get a turn.
inline constexpr std::size_t kSegmentBytes = std::size_t{2} << 20;

/// What one UCX message carries: a stretch of one range, or several small ranges in a row.
struct Segment {
  std::byte* data = nullptr;
  std::size_t size = 0;
  /// If not empty, these take the place of `data`.
  Ranges packed{};
  Device device{};
};

/// Cuts a transfer into segments. It goes by sizes and devices alone, so both ends cut alike.
class Cutter {
 public:
  explicit Cutter(Ranges ranges) : rest_(ranges) {}

  [[nodiscard]] bool finished() const { return rest_.empty(); }

  Segment next() {
    const Range& first = rest_.front();
    const bool on_hosts = first.device.is_cpu() && first.peer_device.is_cpu();
    if (on_hosts && rest_.size() > 1 && is_small(first) && is_small(rest_[1])) return pack();
    const std::size_t size = std::min(first.size - offset_, on_hosts ? kSegmentBytes : kDeviceSegmentBytes);
    const Segment segment{first.data + offset_, size, {}, first.device};
    offset_ += size;
    if (offset_ == first.size) {
      rest_ = rest_.subspan(1);
      offset_ = 0;
    }
    return segment;
  }

 private:
  static constexpr std::size_t kDeviceSegmentBytes = std::size_t{16} << 20;
  static constexpr std::size_t kPackBytes = std::size_t{256} << 10;
  static constexpr std::size_t kPackRanges = 8192;

  /// Whether copying it once more at each end costs less than a message of its own.
  static bool is_small(const Range& range) { return range.size < std::size_t{32} << 10; }

  Segment pack() {
    const std::size_t most = std::min(rest_.size(), kPackRanges);
    std::size_t count = 0;
    std::size_t size = 0;
    while (count < most && size < kPackBytes && is_small(rest_[count])) size += rest_[count++].size;
    const Segment segment{nullptr, size, rest_.first(count)};
    rest_ = rest_.subspan(count);
    return segment;
  }

  Ranges rest_;
  std::size_t offset_ = 0;
};

}  // namespace tensorway::ucx
