#pragma once

#include "tensorway/future.h"

namespace tensorway::rpc::detail {

/// Converts a time-out as torch gives it: in seconds, with 0 for none. Throws `InvalidArgument`.
inline Timeout to_timeout(double seconds) {
  // Longer ones, such as infinity, would overflow the clock.
  constexpr double kMaxSeconds = 1e9;
  if (!(seconds >= 0)) throw InvalidArgument("a timeout is a number of seconds, or 0 for none");
  if (seconds == 0 || seconds >= kMaxSeconds) return std::nullopt;
  return std::chrono::round<Clock::duration>(std::chrono::duration<double>(seconds));
}

}  // namespace tensorway::rpc::detail
