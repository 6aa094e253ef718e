#pragma once

#include "tensorway/metrics.h"

namespace tensorway::detail {

/// Each number of a `PeerMetrics` or `ChannelMetrics`, for whatever adds them up or prints them.
template <typename Owner>
struct MetricField {
  const char* name;
  std::uint64_t Owner::*value;
  bool gauge = false;
};

inline constexpr std::array<MetricField<PeerMetrics>, 9> kPeerFields{
    {{"messages_sent", &PeerMetrics::messages_sent},
     {"messages_received", &PeerMetrics::messages_received},
     {"bytes_sent", &PeerMetrics::bytes_sent},
     {"bytes_received", &PeerMetrics::bytes_received},
     {"send_queue_depth", &PeerMetrics::send_queue_depth, true},
     {"receive_queue_depth", &PeerMetrics::receive_queue_depth, true},
     {"pipes_lost", &PeerMetrics::pipes_lost},
     {"calls_in_flight", &PeerMetrics::calls_in_flight, true},
     {"call_errors", &PeerMetrics::call_errors}}};

inline constexpr std::array<MetricField<ChannelMetrics>, 7> kChannelFields{
    {{"messages_sent", &ChannelMetrics::messages_sent},
     {"messages_received", &ChannelMetrics::messages_received},
     {"bytes_sent", &ChannelMetrics::bytes_sent},
     {"bytes_received", &ChannelMetrics::bytes_received},
     {"queue_depth", &ChannelMetrics::queue_depth, true},
     {"fallbacks", &ChannelMetrics::fallbacks},
     {"errors", &ChannelMetrics::errors}}};

/// Adds one pipe's metrics to `total`. If the pipe has `ended`, its gauges and routes are left out.
void add_metrics(PeerMetrics& total, const PeerMetrics& pipe, bool ended);

}  // namespace tensorway::detail
