#pragma once

#include <functional>
#include <memory>

#include "tensorway/mesh/command.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::mesh {

/// Runs the `argument` of a `kFunction` or `kCollective`, and returns its outputs. Returns nothing if
/// the command failed for a reason that another command or rank reports. A poisoned input is an undefined
/// tensor. An exception fails the command.
using FunctionRunner = std::function<std::optional<std::vector<at::Tensor>>(
    Bytes argument, std::span<const at::Tensor> inputs, StreamId stream)>;

/// Lets the worker's Python code act on its executor, from any thread.
struct ExecutorControls {
  std::function<void(std::uint32_t rank)> on_rank_lost;
  /// Fails every later command that uses the tensor's memory, with `cause` as its error.
  std::function<void(const at::Tensor& tensor, std::string cause)> poison;
};

/// Makes an agent that has not started run a controller's commands for `rank`, until it shuts down. Each
/// stream takes one of its handler threads while it has work. `gpu` must be among the agent's devices.
ExecutorControls serve_commands(rpc::Agent& agent, std::uint32_t rank, std::optional<c10::Device> gpu,
                                FunctionRunner run_function);

}  // namespace tensorway::mesh
