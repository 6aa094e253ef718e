#pragma once

#include <string>
#include <vector>

// What the host has for RDMA, and what UCX can do with it. All of it may block; the last two need a UCP
// context to exist.
namespace tensorway::ucx {

/// Those that are up, as UCX names them.
std::vector<std::string> rdma_ports();

/// Names the ports of the host, and of UCX_NET_DEVICES, that this UCX has no driver for. Empty if it has all.
std::string rdma_warning();

/// Whether the card can register CUDA memory, which is GPUDirect RDMA.
bool reaches_gpu_memory(const std::string& card);

}  // namespace tensorway::ucx
