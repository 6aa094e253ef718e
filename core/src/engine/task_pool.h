#pragma once

#include <array>
#include <list>
#include <thread>

#include "engine/wake_policy.h"
#include "tensorway/detail/engine_core.h"

namespace tensorway::detail {

struct TaskQueue;

/// One of a context's own threads. Owned by the progress lock.
struct WorkerThread {
  const EngineCore* engine = nullptr;
  std::thread thread{};
  ThreadState state{.is_worker = true, .action = Action::kSleep};
  /// The queue of the task that it is running, if any.
  TaskQueue* queue = nullptr;
  /// Rises after each task, so that the `BlockedTask` of an earlier one is ignored.
  std::uint64_t serial = 0;
  /// How many things its task is waiting for.
  std::size_t blocks = 0;
};

/// The tasks of one `Engine::Queue`.
struct TaskQueue {
  /// Bounds the threads: with so many tasks blocked, only those start that somebody waits for.
  static constexpr std::size_t kMostBlocked = 512;

  struct Entry {
    Task task;
    std::uint64_t serial = 0;
  };

  [[nodiscard]] bool ordinary_may_start() const { return !ordinary.empty() && blocked < kMostBlocked; }
  [[nodiscard]] bool can_start() const {
    return queued > 0 && (running - blocked < limit || may_exceed_limit) &&
           (!awaited.empty() || ordinary_may_start());
  }
  [[nodiscard]] bool idle() const { return queued == 0 && running == 0; }

  std::size_t queued = 0;
  /// Started and not finished, the blocked ones included.
  std::size_t running = 0;
  std::size_t blocked = 0;
  std::size_t limit = SIZE_MAX;
  bool may_exceed_limit = false;
  /// Together they are one queue, in the order of their serials.
  Deque<Entry> ordinary;
  Deque<Entry> awaited;
  Clock::time_point last_start;
  std::vector<Task> on_idle;
};

/// The queued steps and tasks of one context, their limits, and the worker threads. It says what may start,
/// but not who starts it. Owned by the progress lock.
class TaskPool {
 public:
  explicit TaskPool(const Config& config);
  TaskPool(const TaskPool&) = delete;
  TaskPool& operator=(const TaskPool&) = delete;
  ~TaskPool();

  TaskQueue& queue(Engine::Queue which) { return queues_[static_cast<std::size_t>(which)]; }
  void push_step(Task step) { steps_.push_back(std::move(step)); }
  void push(Engine::Queue which, Task task, bool awaited);
  [[nodiscard]] Runnable runnable() const;
  /// Whether nothing is running and nothing can start.
  [[nodiscard]] bool drained() const;

  Task start_step();
  void finish_step() { --running_; }
  /// Takes the next task of the first runnable queue.
  Task start_task(WorkerThread& worker, Clock::time_point now);
  void finish_task(WorkerThread& worker);
  /// Lets one callback start over the limit if none has started for a while: those that are running may be
  /// waiting, by means that the pool cannot see, for one that is still queued.
  void allow_callback_if_stalled(Clock::time_point now);

  /// Starts a thread that runs `body`. Throws `std::system_error`.
  void add_worker(const EngineCore& engine, const std::function<void(WorkerThread&)>& body);
  /// A thread that has not been joined yet, or an empty one.
  std::thread take_thread();

  /// Workers that are in the reactor or have just been started, and so have yet to look for work.
  std::size_t sleepers = 0;
  /// Whether one of them has been woken for work.
  bool wakeup_pending = false;
  /// Whether the last attempt to start a thread failed.
  bool out_of_threads = false;

 private:
  Deque<Task> steps_;
  std::array<TaskQueue, 5> queues_;
  std::uint64_t last_serial_ = 0;
  /// Steps and tasks together.
  std::size_t running_ = 0;
  std::list<WorkerThread> workers_;
};

}  // namespace tensorway::detail
