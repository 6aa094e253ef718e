#pragma once

#include <atomic>
#include <mutex>

#include "tensorway/backend/engine.h"

namespace spdlog {
class logger;
}

namespace tensorway::detail {

class EventPoller;
class Reactor;
class TaskPool;
class WakePolicy;
struct ThreadState;
struct WorkerThread;
enum class Action : std::uint8_t;

/// A running task that waits for a future, or has an unanswered call. Meanwhile it does not count towards its
/// queue's limit.
struct BlockedTask {
  WorkerThread* worker = nullptr;
  std::uint64_t serial = 0;
};

/// The one implementation of `Engine`. It holds the lock, reports events to the `WakePolicy`, and carries out
/// that policy's decisions with the `Reactor` and the `TaskPool`. docs/architecture.md has a diagram.
class EngineCore final : public Engine {
 public:
  static EngineCore& of(Engine& engine) { return static_cast<EngineCore&>(engine); }

  explicit EngineCore(const Config& config);
  virtual ~EngineCore();

  void defer(Task task) override { deferred_.push_back(std::move(task)); }
  void dispose(std::shared_ptr<void> object) override {
    if (object) disposed_.push_back(std::move(object));
  }
  void post_step(Task step) override;
  TimerId start_timer(Clock::duration delay, Task action) override;
  void cancel_timer(TimerId& timer) override;
  void watch(std::function<bool()> test, Callback<void(const Failure&)> done) override;
  void log(LogLevel level, std::string text) override;
  void log_now(LogLevel level, std::string_view text) const override;
  [[nodiscard]] bool inherited() const noexcept override;

  // Without the lock.

  /// Starts the first worker, or throws `Overloaded`. The workers keep the engine alive until `stop`.
  void start();
  /// Lets the workers end once no work is left. Waits for that, unless called from inside that work.
  void stop();
  void refuse_if_inherited() const;
  [[nodiscard]] bool on_own_thread() const { return current_worker() != nullptr; }
  /// Returns whether `future` is done.
  bool wait(FutureState& future, Timeout timeout, InterruptCheck check);

  // Under the lock.

  /// Runs `task` under the lock, once the code that is running now has returned, and at the latest just
  /// before this thread unlocks. It may queue more.
  void before_unlock(Task task) { before_unlock_.push_back(std::move(task)); }

  void set_limit(Queue queue, std::size_t running);
  /// Whether no task of `queue` is queued or running.
  [[nodiscard]] bool idle(Queue queue) const;
  /// Runs `action` under the lock when `queue`, which is busy now, becomes idle.
  void when_idle(Queue queue, Task action);

  /// Has no effect unless the calling thread is running one of this engine's tasks.
  BlockedTask mark_blocked();
  /// Any thread may call this, even after the task has ended.
  static void mark_unblocked(BlockedTask& task);

  /// Notes that this thread sends a small message. Returns true if the message should wait for the next poll,
  /// because more are about to follow and one write can carry them all.
  bool should_batch();

  Reactor& reactor() { return *reactor_; }

 private:
  // engine_core.cc
  void lock() override;
  void unlock() noexcept override;
  void enqueue(Queue queue, Task task, bool awaited) override;
  /// Runs the tasks of `before_unlock`, and applies changed watches. Either may make work.
  void flush();
  void update_wakeups();
  /// Sees to it that a worker sleeps in the reactor, or soon will. Returns false if no thread can be had.
  bool ensure_sleeper();
  /// Without the lock.
  void run(Task& task) const noexcept;
  void pause(ThreadState& thread, Action action) const;

  // worker_loop.cc
  void work(WorkerThread& self);
  void handle_wakeup(WorkerThread& self, bool woken_by_sockets, Clock::time_point now);
  Action choose_work(WorkerThread& self, Clock::time_point now);
  [[nodiscard]] WorkerThread* current_worker() const;

  // wait_loop.cc
  /// Polls until `future` is done or `until` has come. Returns false if this thread should park instead.
  bool poll_for(FutureState& future, ThreadState& self, Clock::time_point now, Clock::time_point until);
  void park_for(FutureState& future, Clock::time_point until);
  [[nodiscard]] bool in_step() const;

  const std::uint32_t generation_;
  const std::unique_ptr<spdlog::logger> logger_;
  std::mutex mutex_;
  std::mutex join_mutex_;
  mutable std::mutex log_mutex_;
  /// Threads that are trying to lock, for which a spinning thread makes way.
  std::atomic<int> contenders_ = 0;

  const std::unique_ptr<Reactor> reactor_;
  const std::unique_ptr<TaskPool> pool_;
  const std::unique_ptr<WakePolicy> policy_;
  const std::unique_ptr<EventPoller> event_poller_;
  Vector<Task> before_unlock_;
  Vector<Task> deferred_;
  Vector<std::shared_ptr<void>> disposed_;
  bool stopped_ = false;
};

}  // namespace tensorway::detail
