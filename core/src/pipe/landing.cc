#include "tensorway/detail/landing.h"

#include <fmt/format.h>

#include "tensorway/detail/storage_hold.h"

namespace tensorway::detail {

Failure misfit(std::span<const BufferInfo> wanted, std::span<const Buffer> targets) {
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

void land(Engine& engine, std::shared_ptr<PipeEnd> pipe, std::shared_ptr<Incoming> incoming,
          std::shared_ptr<const Landing> landing, Completion done) {
  engine.defer([&engine, pipe = std::move(pipe), incoming = std::move(incoming), landing = std::move(landing),
                done = std::move(done)]() mutable {
    incoming->copy_inline(landing->targets);
    const auto outcome = make_pooled<Failure>();
    Future<void> released;
    {
      const Engine::Lock lock(engine);
      released = pipe->receive(incoming, landing->targets, landing->marks,
                               [outcome](const Failure& failure) { *outcome = failure; });
    }
    // The result is reported before the lock is next free after the release, so `outcome` is set below.
    FutureAccess::on_unlock(
        released, [&engine, outcome, landing, done = std::move(done)](const Future<void>& /*done*/) {
          for (const Buffer& target : landing->targets) note_write(target.owner);
          if (landing->on_written) landing->on_written();
          const Engine::Lock lock(engine);
          done(*outcome);
        });
  });
}

}  // namespace tensorway::detail
