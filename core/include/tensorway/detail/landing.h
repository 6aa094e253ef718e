#pragma once

#include <functional>

#include "tensorway/detail/pipe_end.h"

namespace tensorway::detail {

/// Memory of the user's that a message is to be received into. Must not be dropped under the lock.
struct Landing {
  std::vector<Buffer> targets;
  std::shared_ptr<Marks> marks{};
  /// Runs without the lock once writes have stopped, before anybody hears of that.
  std::function<void()> on_written{};
};

/// Why the targets cannot take those buffers, if they cannot.
Failure misfit(std::span<const BufferInfo> wanted, std::span<const Buffer> targets);

/// For memory that is held, but is no longer its tensor's: see `hold_storage`.
Error storage_moved();
/// That error, if it is so for one of the buffers.
Failure check_storages(std::span<const Buffer> buffers);

/// Receives a message into targets that fit, what came with its descriptor too. Calls `done` under the lock
/// once nothing writes them any more, and drops it outside. Call it under the lock.
/// `PipeEnd::stop_receiving` hastens that.
void land(Engine& engine, std::shared_ptr<PipeEnd> pipe, std::shared_ptr<Incoming> incoming,
          std::shared_ptr<const Landing> landing, Completion done);

}  // namespace tensorway::detail
