#pragma once

#include "tensorway/detail/engine_core.h"

namespace tensorway::detail {

/// What a pipe's channels have reported, in order. The pipe acts on a report only when no channel is on the
/// stack, so none is ever re-entered. Owned by the progress lock; shared, since a transfer may complete after
/// its pipe has gone.
class CompletionQueue : public std::enable_shared_from_this<CompletionQueue> {
 public:
  explicit CompletionQueue(EngineCore& engine) : engine_(engine) {}

  /// `task` runs before the lock is released, and is destroyed after that.
  void push(Task task) {
    if (tasks_.empty()) engine_.before_unlock([self = shared_from_this()] { self->run(); });
    tasks_.push_back(std::move(task));
  }

  /// The pipe also calls this before each frame. A task may call it again.
  void run() {
    if (tasks_.empty()) return;
    while (next_ < tasks_.size()) tasks_[next_++]();
    next_ = 0;
    engine_.defer([finished = std::exchange(tasks_, {})] {});
  }

 private:
  EngineCore& engine_;
  Vector<Task> tasks_;
  std::size_t next_ = 0;
};

}  // namespace tensorway::detail
