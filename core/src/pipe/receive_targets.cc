#include "tensorway/detail/receive_targets.h"

#include <fmt/format.h>

#include "tensorway/detail/storage_hold.h"

namespace tensorway::detail {

Failure target_mismatch(std::span<const BufferInfo> wanted, std::span<const Buffer> targets) {
  if (targets.size() != wanted.size()) {
    return InvalidArgument(
        fmt::format("the message has {} buffers, but {} targets were given", wanted.size(), targets.size()));
  }
  for (std::size_t i = 0; i < targets.size(); ++i) {
    const Buffer& target = targets[i];
    if (target.size != wanted[i].size || target.device != wanted[i].target) {
      return InvalidArgument(fmt::format("buffer {} is {} bytes for {}, but its target is {} bytes on {}", i,
                                         wanted[i].size, to_string(wanted[i].target), target.size,
                                         to_string(target.device)));
    }
    if (target.data == nullptr && target.size > 0)
      return InvalidArgument(fmt::format("target {} has no memory", i));
  }
  return std::nullopt;
}

void receive_into(Engine& engine, std::shared_ptr<PipeEnd> pipe, std::shared_ptr<Incoming> incoming,
                  std::shared_ptr<const ReceiveTargets> given_targets, Completion done) {
  engine.defer([&engine, pipe = std::move(pipe), incoming = std::move(incoming),
                given_targets = std::move(given_targets), done = std::move(done)]() mutable {
    incoming->copy_inline(given_targets->targets);
    const auto outcome = make_pooled<Failure>();
    Future<void> released;
    {
      const Engine::Lock lock(engine);
      released = pipe->receive(incoming, given_targets->targets, given_targets->stream_events,
                               [outcome](const Failure& failure) { *outcome = failure; });
    }
    // The result comes no later than in the same hold of the lock as the release, so `outcome` is set by
    // then.
    FutureAccess::on_unlock(
        released, [&engine, outcome, given_targets, done = std::move(done)](const Future<void>& /*done*/) {
          for (const Buffer& target : given_targets->targets) note_write(target.owner);
          if (given_targets->on_written) given_targets->on_written();
          const Engine::Lock lock(engine);
          done(*outcome);
        });
  });
}

}  // namespace tensorway::detail
