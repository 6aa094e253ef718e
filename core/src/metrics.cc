#include "tensorway/metrics.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>

#include "tensorway/detail/metrics.h"

namespace tensorway {
namespace {

void add_histogram(Histogram& total, const Histogram& more) {
  for (std::size_t bucket = 0; bucket < Histogram::kBuckets; ++bucket)
    total.counts[bucket] += more.counts[bucket];
  total.sum += more.sum;
}

void add_fields(auto& total, const auto& more, const auto& fields, bool ended) {
  for (const auto& field : fields) total.*field.value += field.gauge && ended ? 0 : more.*field.value;
}

std::string metric_label(std::string_view name, std::string_view value) {
  std::string text = fmt::format("{}=\"", name);
  for (const char letter : value) {
    if (letter == '\\' || letter == '"' || letter == '\n') text += '\\';
    text += letter == '\n' ? 'n' : letter;
  }
  return text + '"';
}

/// Prometheus's lines by metric, because the format wants those of one metric together.
using MetricLines = std::map<std::string, std::string>;

std::string& lines_of(MetricLines& out, const std::string& name, std::string_view type) {
  return out.try_emplace(name, fmt::format("# TYPE tensorway_{} {}\n", name, type)).first->second;
}

void print_fields(MetricLines& out, const std::string& prefix, const std::string& labels, const auto& owner,
                  const auto& fields) {
  for (const auto& field : fields) {
    const std::string name = prefix + field.name + (field.gauge ? "" : "_total");
    lines_of(out, name, field.gauge ? "gauge" : "counter") +=
        fmt::format("tensorway_{}{{{}}} {}\n", name, labels, owner.*field.value);
  }
}

void print_histogram(MetricLines& out, const std::string& name, const std::string& labels,
                     const Histogram& histogram) {
  using Seconds = std::chrono::duration<double>;
  std::string& lines = lines_of(out, name, "histogram");
  std::uint64_t count = 0;
  for (std::size_t bucket = 0; bucket < Histogram::kBuckets; ++bucket) {
    const bool last = bucket + 1 == Histogram::kBuckets;
    const std::string bound = last ? "+Inf" : fmt::to_string(Seconds(Histogram::bound(bucket)).count());
    count += histogram.counts[bucket];
    lines += fmt::format("tensorway_{}_bucket{{{},le=\"{}\"}} {}\n", name, labels, bound, count);
  }
  lines += fmt::format("tensorway_{0}_sum{{{1}}} {2}\ntensorway_{0}_count{{{1}}} {3}\n", name, labels,
                       Seconds(histogram.sum).count(), count);
}

}  // namespace

void Histogram::add(Clock::duration duration) {
  const auto micros =
      std::max<std::int64_t>(std::chrono::ceil<std::chrono::microseconds>(duration).count(), 1);
  ++counts[std::min<std::size_t>(std::bit_width(static_cast<std::uint64_t>(micros - 1)), kBuckets - 1)];
  sum += duration;
}

void detail::add_metrics(PeerMetrics& total, const PeerMetrics& pipe, bool ended) {
  total.peer = pipe.peer;
  if (!ended && !pipe.transport.empty()) {
    total.transport = pipe.transport;
    total.routes = pipe.routes;
  }
  add_fields(total, pipe, kPeerFields, ended);
  add_histogram(total.call_latency, pipe.call_latency);
  for (const auto& [name, channel] : pipe.channels) {
    add_fields(total.channels[name], channel, kChannelFields, ended);
    add_histogram(total.channels[name].latency, channel.latency);
  }
}

std::string to_prometheus(std::span<const PeerMetrics> peers) {
  const auto name_of = [](DeviceType type) { return type == DeviceType::kCpu ? "cpu" : "cuda"; };
  MetricLines out;
  for (const PeerMetrics& peer : peers) {
    const std::string labels = metric_label("peer", peer.peer);
    print_fields(out, "", labels, peer, detail::kPeerFields);
    print_histogram(out, "call_latency_seconds", labels, peer.call_latency);
    for (const auto& [name, channel] : peer.channels) {
      const std::string more = labels + "," + metric_label("channel", name);
      print_fields(out, "channel_", more, channel, detail::kChannelFields);
      print_histogram(out, "channel_latency_seconds", more, channel.latency);
    }
    for (const Route& route : peer.routes) {
      lines_of(out, "route_info", "gauge") +=
          fmt::format("tensorway_route_info{{{},{},source=\"{}\",target=\"{}\",min_bytes=\"{}\",{}}} 1\n",
                      labels, metric_label("transport", peer.transport), name_of(route.source),
                      name_of(route.target), route.min_bytes, metric_label("channel", route.channels.at(0)));
    }
  }
  std::string text;
  for (const auto& [name, lines] : out) text += lines;
  return text;
}

}  // namespace tensorway
