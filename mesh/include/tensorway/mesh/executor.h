#pragma once

#include <functional>
#include <memory>

#include "tensorway/mesh/command.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::mesh {

/// Runs the `argument` of a `kFunction` or `kCollective`, and gives its outputs. A poisoned input is
/// undefined. What it throws fails the command.
using FunctionRunner = std::function<std::vector<at::Tensor>(
    Bytes argument, std::span<const at::Tensor> inputs, StreamId stream)>;

/// Makes an agent that has not started run a controller's commands for `rank`, until it shuts down. Each
/// stream takes one of its handler threads while it has work. `gpu` must be among the agent's devices.
/// Gives the function that is to be told of each lost rank.
std::function<void(std::uint32_t)> serve_commands(rpc::Agent& agent, std::uint32_t rank,
                                                  std::optional<c10::Device> gpu,
                                                  FunctionRunner run_function);

}  // namespace tensorway::mesh
