#pragma once

#include <functional>

#include "tensorway/backend/engine.h"

namespace tensorway::detail {

/// Carries out `Engine::watch`. For `spin`, a test runs as a step, so whoever polls repeats it. Then it goes
/// to one task that sleeps between rounds, for a sixteenth of the newest test's age. Owned by the progress
/// lock.
class EventPoller {
 public:
  EventPoller(Engine& engine, Clock::duration spin) : engine_(engine), spin_(spin) {}

  void add(std::function<bool()> test, Callback<void(const Failure&)> done);

 private:
  struct Watched {
    std::function<bool()> test;
    Callback<void(const Failure&)> done;
    /// The end of the first test, which may be what starts the work.
    std::optional<Clock::time_point> since{};

    /// Without the lock. Runs the test once, and returns whether the watch has ended.
    bool check(Engine& engine);
  };

  void step(std::shared_ptr<Watched> watched);
  void poll_slowly();

  Engine& engine_;
  const Clock::duration spin_;
  /// Tests that are older than `spin_`, and that the task has yet to take.
  std::vector<std::shared_ptr<Watched>> for_task_;
  bool task_is_running_ = false;
};

}  // namespace tensorway::detail
