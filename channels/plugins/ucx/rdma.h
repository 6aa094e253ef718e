#pragma once

#include <algorithm>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "tensorway/error.h"

namespace tensorway::ucx {

/// One of the ways that UCX has chosen to a peer, such as rc_mlx5 on mlx5_0:1.
struct Lane {
  std::string transport;
  std::string device;
};

/// The network card of a port such as mlx5_0:1.
inline std::string card_of(const std::string& port) { return port.substr(0, port.find(':')); }

inline std::string describe(std::span<const Lane> lanes) {
  std::string text;
  for (const Lane& lane : lanes) {
    const std::string name = lane.transport + "/" + lane.device;
    if (text.find(name) == std::string::npos) text += (text.empty() ? "" : ", ") + name;
  }
  return text;
}

/// Why GPU memory must not go over these lanes, unless a card on one of them reads it by RDMA. UCX's other
/// way for an endpoint that handles errors is to copy 8 KiB at a time, and wait for the GPU after each.
inline Failure gpu_obstacle(std::span<const Lane> lanes,
                            const std::function<bool(const std::string& card)>& reaches_gpu_memory) {
  const auto direct = [&](const Lane& lane) {
    const std::string& name = lane.transport;
    return (name.starts_with("rc_") || name.starts_with("dc_") || name == "srd") &&
           reaches_gpu_memory(card_of(lane.device));
  };
  if (std::ranges::any_of(lanes, direct)) return std::nullopt;
  return InvalidArgument("UCX has no GPUDirect RDMA to the peer (it uses " + describe(lanes) +
                         "), and would move GPU memory 8 KiB at a time; list cuda_ipc and cuda_staged in "
                         "channels too");
}

// These three may block. The last two need a UCP context to exist.

/// The host's RDMA ports that are up, as UCX names them.
std::vector<std::string> rdma_ports();

/// Names the ports of the host, and of UCX_NET_DEVICES, that this UCX has no driver for. Empty if it has all.
std::string rdma_warning();

/// Whether the card can register CUDA memory, which is GPUDirect RDMA.
bool reaches_gpu_memory(const std::string& card);

}  // namespace tensorway::ucx
