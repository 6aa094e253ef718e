#pragma once

#include <functional>

#include "tensorway/backend/engine.h"

namespace tensorway::detail {

/// Carries out `Engine::watch`. A young test is a step, so whoever polls repeats it. An older one goes to a
/// single task that sleeps between rounds, for a sixteenth of the youngest one's age. Owned by the progress
/// lock.
class Lookout {
 public:
  Lookout(Engine& engine, Clock::duration spin) : engine_(engine), spin_(spin) {}

  void add(std::function<bool()> test, Callback<void(const Failure&)> done);

 private:
  struct Watched {
    std::function<bool()> test;
    Callback<void(const Failure&)> done;
    /// The end of the first test, which may be what starts the work.
    std::optional<Clock::time_point> since{};

    /// Without the lock. Returns whether it is over.
    bool check(Engine& engine);
  };

  void step(std::shared_ptr<Watched> watched);
  void keep_watch();

  Engine& engine_;
  const Clock::duration spin_;
  /// Old, and not yet taken by the task.
  std::vector<std::shared_ptr<Watched>> handed_over_;
  bool watching_ = false;
};

}  // namespace tensorway::detail
