#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "tensorway/pipe.h"

namespace tensorway {

/// Bucket `i` counts the durations over half of `bound(i)` and up to that; the first also has the shorter
/// ones, and the last the longer ones.
struct Histogram {
  static constexpr std::size_t kBuckets = 28;
  static constexpr std::chrono::microseconds bound(std::size_t bucket) {
    return std::chrono::microseconds(std::int64_t{1} << bucket);
  }

  void add(Clock::duration duration);

  std::array<std::uint64_t, kBuckets> counts{};
  Clock::duration sum{};
};

/// A message counts once for each pair of devices that its buffers cross.
struct ChannelMetrics {
  std::uint64_t messages_sent = 0;
  std::uint64_t messages_received = 0;
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
  /// Messages being sent or received now.
  std::uint64_t queue_depth = 0;
  /// Messages that took a later channel, because this one was unusable.
  std::uint64_t fallbacks = 0;
  std::uint64_t errors = 0;
  /// From the start of a send until the receiver has the bytes.
  Histogram latency;
};

/// A snapshot of all that a context has exchanged with one peer, tensorway's own messages included.
struct PeerMetrics {
  /// A worker's name. A peer without one goes by its address, and is forgotten when its pipes have closed.
  std::string peer;
  /// Both are empty while no pipe is open.
  std::string transport;
  std::vector<Route> routes;

  std::uint64_t messages_sent = 0;
  std::uint64_t messages_received = 0;
  /// Of metadata and buffers, in control frames or through channels.
  std::uint64_t bytes_sent = 0;
  std::uint64_t bytes_received = 0;
  /// Sends without a result.
  std::uint64_t send_queue_depth = 0;
  /// Messages that have been announced, and that no handler or receive has taken.
  std::uint64_t receive_queue_depth = 0;
  std::uint64_t pipes_lost = 0;

  std::uint64_t calls_in_flight = 0;
  /// Calls that ended in an `Error`. A Python function's exception travels as a result.
  std::uint64_t call_errors = 0;
  /// Of the calls that got a response.
  Histogram call_latency;

  std::map<std::string, ChannelMetrics> channels;
};

/// In Prometheus's text format.
std::string to_prometheus(std::span<const PeerMetrics> peers);

}  // namespace tensorway
