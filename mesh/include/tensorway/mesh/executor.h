#pragma once

#include <functional>
#include <memory>

#include "tensorway/mesh/command.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::mesh {

struct CommandResult {
  std::vector<at::Tensor> outputs{};
  /// If not empty, a small value for the command's future. It travels in the batch's answer.
  std::string value{};
};

/// Runs the `argument` of a `kFunction` or `kCollective`, and returns its result. Returns nothing if
/// the command failed for a reason that another command or rank reports. A poisoned input is an undefined
/// tensor. An exception fails the command.
using FunctionRunner = std::function<std::optional<CommandResult>(
    Bytes argument, std::span<const at::Tensor> inputs, StreamId stream)>;

/// Lets the worker's Python code act on its executor, from any thread.
struct ExecutorControls {
  std::function<void(std::uint32_t rank)> on_rank_lost;
  /// Tells it the index of another rank's GPU.
  std::function<void(std::uint32_t rank, std::uint8_t gpu)> set_gpu_of;
  /// Fails every later command that uses the tensor's memory, with `cause` as its error.
  std::function<void(const at::Tensor& tensor, std::string cause)> poison;
};

/// Makes an agent that has not started run and relay a controller's commands as `rank`, until it shuts down.
/// Each stream takes one of its handler threads while it has work. `gpu` must be among the agent's devices.
ExecutorControls serve_commands(rpc::Agent& agent, std::uint32_t rank, std::optional<c10::Device> gpu,
                                FunctionRunner run_function);

}  // namespace tensorway::mesh
