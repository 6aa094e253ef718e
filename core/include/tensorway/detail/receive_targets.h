#pragma once

#include <functional>

#include "tensorway/detail/pipe_end.h"

namespace tensorway::detail {

/// Memory of the user's that a message is to be received into. Must not be dropped under the lock.
struct ReceiveTargets {
  std::vector<Buffer> targets;
  std::shared_ptr<StreamEvents> stream_events{};
  /// Runs without the lock once writes have stopped, before the receive is reported.
  std::function<void()> on_written{};
};

/// The error for targets that differ from `wanted` in count, size or device.
Failure target_mismatch(std::span<const BufferInfo> wanted, std::span<const Buffer> targets);

/// Under the lock. Receives a message, with its inline buffers, into targets that fit. Calls `done` under the
/// lock once nothing writes them any more, which `PipeEnd::stop_receiving` brings about, and drops it
/// outside.
void receive_into(Engine& engine, std::shared_ptr<PipeEnd> pipe, std::shared_ptr<Incoming> incoming,
                  std::shared_ptr<const ReceiveTargets> given_targets, Completion done);

}  // namespace tensorway::detail
