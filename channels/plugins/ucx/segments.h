#pragma once

#include "../../src/cursor.h"

namespace tensorway::ucx {

/// Long enough to hide a message's overhead, short enough that other transfers soon get a turn.
inline constexpr std::size_t kSegmentBytes = std::size_t{2} << 20;

/// What one UCX message carries: a part of one range, or several small ranges, which are packed.
struct Segment {
  detail::Vector<iovec> pieces{};
  std::size_t size = 0;
};

/// Goes by sizes and devices alone, so both ends cut a transfer alike.
inline Segment next_segment(channels::Cursor& cursor) {
  constexpr std::size_t kDeviceSegmentBytes = std::size_t{16} << 20;
  // Copying a range below this size once more at each end costs less than a message of its own.
  constexpr std::size_t kSmallRange = std::size_t{32} << 10;
  constexpr std::size_t kPackBytes = std::size_t{256} << 10;
  constexpr std::size_t kPackRanges = 8192;

  const Ranges rest = cursor.rest();
  const bool on_hosts = rest[0].device.is_cpu() && rest[0].peer_device.is_cpu();
  const std::size_t most = on_hosts ? std::min(rest.size(), kPackRanges) : 0;
  std::size_t count = 0;
  for (std::size_t size = 0; count < most && size < kPackBytes && rest[count].size < kSmallRange; ++count)
    size += rest[count].size;
  Segment segment;
  segment.size = cursor.take(on_hosts ? kSegmentBytes : kDeviceSegmentBytes, std::max<std::size_t>(count, 1),
                             segment.pieces);
  return segment;
}

}  // namespace tensorway::ucx
