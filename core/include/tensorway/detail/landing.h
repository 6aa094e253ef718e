#pragma once

#include "tensorway/detail/pipe_end.h"

namespace tensorway::detail {

/// Memory of the user's that a message is to be received into. Must not be dropped under the lock.
struct Landing {
  std::vector<Buffer> targets;
  std::shared_ptr<Marks> marks{};
};

/// Why the targets cannot take those buffers, if they cannot.
Failure misfit(std::span<const BufferInfo> wanted, std::span<const Buffer> targets);

/// Receives a message into targets that fit, what came with its descriptor too. Calls `done` under the lock
/// once nothing writes them any more, and drops it outside. Call it under the lock.
void land(Engine& engine, std::shared_ptr<PipeEnd> pipe, std::shared_ptr<Incoming> incoming,
          std::shared_ptr<const Landing> landing, Completion done);

}  // namespace tensorway::detail
