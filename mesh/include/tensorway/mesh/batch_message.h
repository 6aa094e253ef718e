#pragma once

#include <ATen/core/Tensor.h>

#include "tensorway/mesh/batch.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::mesh {

/// What all ranks get of a batch.
struct BatchContents {
  /// Every message that carries the batch shares this memory.
  Buffer commands;
  /// The local tensors that the commands use.
  std::vector<at::Tensor> constants;
};

/// Sends the batch to its lowest target: as `MESH_RELAY` if there are others, and else as `MESH_COMMANDS`. A
/// constant that is for none of the targets is replaced by an empty tensor. The future gives an `Answer`'s
/// bytes; an error in sending fails it too.
Future<rpc::Message> send_batch(rpc::Agent& agent, const BatchHeader& header, const BatchContents& contents);

/// Undoes `send_batch`. Throws `InvalidMessage`.
std::pair<BatchHeader, BatchContents> read_batch(const rpc::Message& request);

/// Reads a `MESH_RET` or `MESH_PROGRESS`. Throws `InvalidMessage`.
inline Answer read_answer(const rpc::Message& message) {
  return Answer::read(std::as_bytes(std::span(message.payload)));
}

}  // namespace tensorway::mesh
