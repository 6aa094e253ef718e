#pragma once

#include <algorithm>

#include "tensorway/detail/pipe_end.h"
#include "tensorway/detail/storage_hold.h"

namespace tensorway::detail {

/// For memory that is held, but is no longer its tensor's: see `hold_storage`.
inline Error storage_moved() {
  return InvalidArgument(
      "a tensor's storage has moved since it was given, as it does on resize_ or share_memory_; receive, "
      "expose or prepare it again");
}

/// The buffers of one message that go through channels, from the send or receive until the release. Owned by
/// the progress lock.
class BorrowedBuffers {
 public:
  explicit BorrowedBuffers(Engine& engine) : engine_(engine) {}

  void add(const Buffer& buffer) {
    if (buffer.owner) owners_.push_back(buffer.owner);
  }

  /// Gives the future that `release` completes.
  Future<void> start() {
    released_ = Promise<void>(engine_);
    return released_.future();
  }

  /// Calls `then`, with a device's error if there is one, once the buffers' streams have reached `events` or
  /// `stop_waiting` was called.
  void wait_for_streams(const std::shared_ptr<StreamEvents>& events, Completion then) {
    events_ = events;
    engine_.watch([events] { return events->abandoned || events->reached(); }, std::move(then));
  }

  /// Whether buffers on `device` must still be kept from the channels.
  [[nodiscard]] bool waits_for(Device device) const { return events_ && !device.is_cpu(); }

  void stop_waiting() {
    if (events_) events_->abandoned = true;
    engine_.dispose(std::move(events_));
  }

  /// At the end of a receive. Returns whether the buffers are still their tensors' memory.
  [[nodiscard]] bool note_writes() const {
    std::ranges::for_each(owners_, note_write);
    return std::ranges::none_of(owners_, storage_has_moved);
  }

  /// Drops the owners, outside the lock, and then reports the release. Repeatable.
  void release() {
    if (owners_.empty()) return released_.succeed();
    engine_.defer(
        [&engine = engine_, owners = std::move(owners_), released = std::move(released_)]() mutable {
          owners.clear();
          const Engine::Lock lock(engine);
          released.succeed();
        });
  }

 private:
  Engine& engine_;
  Vector<std::shared_ptr<void>> owners_;
  std::shared_ptr<StreamEvents> events_;
  Promise<void> released_;
};

}  // namespace tensorway::detail
