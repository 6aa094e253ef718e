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

template <typename Owner, typename Fields>
void add_fields(Owner& total, const Owner& more, const Fields& fields, bool ended) {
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

/// The lines of each metric, which the format wants together.
class Exposition {
 public:
  void add_number(const std::string& name, std::string_view type, std::string_view labels,
                  std::uint64_t value) {
    lines_of(name, type) += fmt::format("tensorway_{}{{{}}} {}\n", name, labels, value);
  }

  template <typename Owner, typename Fields>
  void add(const std::string& prefix, const std::string& labels, const Owner& owner, const Fields& fields) {
    for (const auto& field : fields)
      add_number(prefix + field.name + (field.gauge ? "" : "_total"), field.gauge ? "gauge" : "counter",
                 labels, owner.*field.value);
  }

  void add(const std::string& name, const std::string& labels, const Histogram& histogram) {
    using Seconds = std::chrono::duration<double>;
    std::string& lines = lines_of(name, "histogram");
    std::uint64_t count = 0;
    for (std::size_t bucket = 0; bucket < Histogram::kBuckets; ++bucket) {
      const std::string bound = bucket + 1 < Histogram::kBuckets
                                    ? fmt::to_string(Seconds(Histogram::bound(bucket)).count())
                                    : "+Inf";
      count += histogram.counts[bucket];
      lines += fmt::format("tensorway_{}_bucket{{{},le=\"{}\"}} {}\n", name, labels, bound, count);
    }
    lines += fmt::format("tensorway_{0}_sum{{{1}}} {2}\ntensorway_{0}_count{{{1}}} {3}\n", name, labels,
                         Seconds(histogram.sum).count(), count);
  }

  [[nodiscard]] std::string text() const {
    std::string all;
    for (const auto& [name, lines] : metrics_) all += lines;
    return all;
  }

 private:
  std::string& lines_of(const std::string& name, std::string_view type) {
    return metrics_.try_emplace(name, fmt::format("# TYPE tensorway_{} {}\n", name, type)).first->second;
  }

  std::map<std::string, std::string> metrics_;
};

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
  Exposition out;
  for (const PeerMetrics& peer : peers) {
    const std::string labels = metric_label("peer", peer.peer);
    out.add("", labels, peer, detail::kPeerFields);
    out.add("call_latency_seconds", labels, peer.call_latency);
    for (const auto& [name, channel] : peer.channels) {
      const std::string more = labels + "," + metric_label("channel", name);
      out.add("channel_", more, channel, detail::kChannelFields);
      out.add("channel_latency_seconds", more, channel.latency);
    }
    for (const Route& route : peer.routes) {
      const std::string more =
          fmt::format(R"({},{},source="{}",target="{}",min_bytes="{}",{})", labels,
                      metric_label("transport", peer.transport), name_of(route.source), name_of(route.target),
                      route.min_bytes, metric_label("channel", route.channels.at(0)));
      out.add_number("route_info", "gauge", more, 1);
    }
  }
  return out.text();
}

}  // namespace tensorway
