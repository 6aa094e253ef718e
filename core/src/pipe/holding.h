#pragma once

#include <algorithm>

#include "tensorway/detail/pipe_end.h"
#include "tensorway/detail/storage_hold.h"

namespace tensorway::detail {

/// Keeps a message's device buffers from the channels until their streams have reached the marks.
class Hold {
 public:
  [[nodiscard]] bool active() const { return marks_ != nullptr; }

  /// Calls `on_reached` unless `end` comes first.
  void begin(Engine& engine, const std::shared_ptr<Marks>& marks, Completion on_reached) {
    marks_ = marks;
    engine.watch([marks] { return marks->abandoned || marks->reached(); },
                 [marks, on_reached = std::move(on_reached)](const Failure& failure) {
                   if (!marks->abandoned) on_reached(failure);
                 });
  }

  void end(Engine& engine) {
    marks_->abandoned = true;
    engine.dispose(std::move(marks_));
  }

 private:
  std::shared_ptr<Marks> marks_;
};

/// The owners of the buffers that channels are using, and the promise to say when they no longer do.
class Loaned {
 public:
  void keep(const Buffer& buffer) {
    if (buffer.owner) owners_.push_back(buffer.owner);
  }

  /// At the end of a receive. Whether the buffers are still their tensors' memory.
  [[nodiscard]] bool note_writes() const {
    std::ranges::for_each(owners_, note_write);
    return std::ranges::none_of(owners_, storage_has_moved);
  }

  Future<void> start(Engine& engine) {
    released_ = Promise<void>(engine);
    return released_.future();
  }

  void release(Engine& engine) {
    if (owners_.empty()) return released_.succeed();
    engine.defer([&engine, owners = std::move(owners_), released = std::move(released_)]() mutable {
      owners.clear();
      const Engine::Lock lock(engine);
      released.succeed();
    });
  }

 private:
  Vector<std::shared_ptr<void>> owners_;
  Promise<void> released_;
};

}  // namespace tensorway::detail
