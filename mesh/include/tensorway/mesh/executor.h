#pragma once

#include <functional>
#include <memory>

#include "tensorway/mesh/command.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::mesh {

/// Runs the `argument` of a `kFunction` or `kCollective`, and gives its outputs, or nothing if a failure that
/// has been reported elsewhere has reached it. A poisoned input is undefined. What it throws fails the
/// command.
using FunctionRunner = std::function<std::optional<std::vector<at::Tensor>>(
    Bytes argument, std::span<const at::Tensor> inputs, StreamId stream)>;

/// What the front end tells an executor, on any thread.
struct ExecutorControls {
  std::function<void(std::uint32_t rank)> on_rank_lost;
  /// Fails every later command that uses the tensor's memory, with that text.
  std::function<void(const at::Tensor& tensor, std::string cause)> poison;
};

/// Makes an agent that has not started run a controller's commands for `rank`, until it shuts down. Each
/// stream takes one of its handler threads while it has work. `gpu` must be among the agent's devices.
ExecutorControls serve_commands(rpc::Agent& agent, std::uint32_t rank, std::optional<c10::Device> gpu,
                                FunctionRunner run_function);

}  // namespace tensorway::mesh
