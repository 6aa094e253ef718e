#include "conformance/plan.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>

namespace tensorway::tools {
namespace {

constexpr Device kFirstGpu{DeviceType::kCuda, 0};

std::size_t gpus_among(Device one, Device other) { return (one.is_cpu() ? 0 : 1) + (other.is_cpu() ? 0 : 1); }

bool links(const Backend& channel, std::size_t gpus) {
  return gpus < channel.links_with_gpus.size() && channel.links_with_gpus[gpus];
}

/// Names the end that a finding is about, unless both have it.
std::string at_either_end(const std::string& own, const std::string& peer) {
  if (own == peer) return own;
  return own.empty() ? "at the listening end: " + peer : "at the connecting end: " + own;
}

/// One backend at both ends. Either may lack it.
struct BothEnds {
  BackendKind kind;
  const Backend* own;
  const Backend* peer;

  [[nodiscard]] const Backend& any() const { return own != nullptr ? *own : *peer; }
  [[nodiscard]] std::string label() const {
    return (kind == BackendKind::kTransport ? "transport " : "channel ") + any().name;
  }

  [[nodiscard]] std::string obstacle(Device own_device = {}, Device peer_device = {}) const {
    return at_either_end(obstacle_at(own, own_device, peer_device),
                         obstacle_at(peer, peer_device, own_device));
  }

  [[nodiscard]] std::string fault() const {
    if (own == nullptr || peer == nullptr || (own->fault.empty() && peer->fault.empty())) return {};
    return fmt::format("asking whether {} is usable: {}", label(), at_either_end(own->fault, peer->fault));
  }

 private:
  [[nodiscard]] std::string obstacle_at(const Backend* end, Device device, Device other) const {
    if (end == nullptr) return label() + " is unknown; is its plugin configured?";
    if (!end->configured) return label() + " is not configured";
    // A channel for GPUs calls a machine without one unusable, yet may link that machine's CPU to a GPU.
    if (end->obstacle.empty() || (device.is_cpu() && !other.is_cpu() && !links(*end, 0))) return {};
    return label() + " is unusable: " + end->obstacle;
  }
};

std::vector<BothEnds> match(BackendKind kind, const std::vector<Backend>& own,
                            const std::vector<Backend>& peer) {
  std::vector<BothEnds> all;
  all.reserve(own.size());
  for (const Backend& backend : own) all.push_back({kind, &backend, nullptr});
  for (const Backend& backend : peer) {
    const auto found =
        std::ranges::find_if(all, [&](const BothEnds& each) { return each.any().name == backend.name; });
    (found == all.end() ? all.emplace_back(BothEnds{kind, nullptr, nullptr}) : *found).peer = &backend;
  }
  return all;
}

std::string why_missing(Device device, const Gpus& gpus) {
  if (device.is_cpu() || device.index < gpus.count) return {};
  if (gpus.count == 0) return "no GPU: " + gpus.obstacle;
  return fmt::format("no {}: the last GPU is cuda:{}", to_string(device), gpus.count - 1);
}

std::vector<Device> devices_of(const Gpus& gpus) {
  std::vector<Device> devices(1);
  for (std::size_t index = 0; index < std::min<std::size_t>(gpus.count, UINT8_MAX); ++index)
    devices.push_back({DeviceType::kCuda, static_cast<std::uint8_t>(index)});
  return devices;
}

/// Never empty: if the ends have no devices for the channel, a pair that they lack stands for its skip.
std::vector<DevicePair> pairs_for(const Backend& channel, const Capabilities& own, const Capabilities& peer) {
  std::vector<DevicePair> pairs;
  for (const Device here : devices_of(own.gpus)) {
    for (const Device there : devices_of(peer.gpus)) {
      if (links(channel, gpus_among(here, there))) pairs.push_back({here, there});
    }
  }
  if (pairs.empty()) pairs.push_back({kFirstGpu, links(channel, 2) ? kFirstGpu : Device()});
  return pairs;
}

std::string first_obstacle(const BothEnds& transport, const BothEnds& channel, const DevicePair& pair,
                           const Capabilities& own, const Capabilities& peer) {
  const bool suits = links(channel.any(), gpus_among(pair.own, pair.peer));
  const bool configured = channel.own != nullptr && channel.peer != nullptr && channel.own->configured &&
                          channel.peer->configured;
  for (const std::string& obstacle : std::array<std::string, 4>{
           transport.obstacle(), suits ? "" : channel.label() + " does not link these devices",
           // Nobody has looked for GPUs for a channel that is not configured.
           configured ? at_either_end(why_missing(pair.own, own.gpus), why_missing(pair.peer, peer.gpus))
                      : "",
           channel.obstacle(pair.own, pair.peer)}) {
    if (!obstacle.empty()) return obstacle;
  }
  return {};
}

/// A channel for GPUs may have one for the CPU carry its chunks. None of those may take the GPU's memory
/// itself.
std::vector<std::string> with_cpu_channels(const Backend& channel, const std::vector<BothEnds>& all) {
  std::vector<std::string> names{channel.name};
  if (links(channel, 0)) return names;
  for (const BothEnds& other : all) {
    const Backend& carrier = other.any();
    if (links(carrier, 0) && !links(carrier, 1) && !links(carrier, 2) && other.obstacle().empty() &&
        other.fault().empty()) {
      names.push_back(carrier.name);
    }
  }
  return names;
}

}  // namespace

bool RunSettings::include(BackendKind kind, const std::string& name) const {
  const std::vector<std::string>& names = kind == BackendKind::kTransport ? transports : channels;
  return names.empty() || std::ranges::find(names, name) != names.end();
}

std::vector<Pairing> make_plan(const RunSettings& settings, const std::vector<Device>& devices,
                               const Capabilities& own, const Capabilities& peer, bool own_peer) {
  const std::vector<BothEnds> transports = match(BackendKind::kTransport, own.transports, peer.transports);
  const std::vector<BothEnds> channels = match(BackendKind::kChannel, own.channels, peer.channels);
  std::vector<Pairing> plan;
  for (const BothEnds& channel : channels) {
    for (const BothEnds& transport : transports) {
      if (!settings.include(channel.kind, channel.any().name) ||
          !settings.include(transport.kind, transport.any().name)) {
        continue;
      }
      Pairing pairing{.transport = transport.any().name,
                      .channels = with_cpu_channels(channel.any(), channels),
                      .in_one_process =
                          own_peer && std::min(channel.any().reach, transport.any().reach) == Reach::kProcess,
                      .fault = transport.fault().empty() ? channel.fault() : transport.fault(),
                      .devices = devices.empty()
                                     ? pairs_for(channel.any(), own, peer)
                                     : std::vector<DevicePair>{{devices.front(), devices.back()}}};
      for (DevicePair& pair : pairing.devices)
        pair.obstacle = first_obstacle(transport, channel, pair, own, peer);
      plan.push_back(std::move(pairing));
    }
  }
  return plan;
}

}  // namespace tensorway::tools
