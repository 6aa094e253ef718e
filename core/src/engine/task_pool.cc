#include "engine/task_pool.h"

#include <algorithm>

namespace tensorway::detail {
namespace {

constexpr std::size_t kCallbackThreads = 16;
constexpr std::chrono::milliseconds kLongestCallbackStall{100};

}  // namespace

TaskPool::TaskPool(const Config& config) {
  queue(Engine::Queue::kCopies).limit = config.copy_threads - 1;
  queue(Engine::Queue::kCallbacks).limit = kCallbackThreads;
}

TaskPool::~TaskPool() {
  // Threads are left only if one of them stopped the engine. Each has let go of it, so is about to end.
  for (WorkerThread& worker : workers_) {
    if (worker.thread.joinable()) worker.thread.detach();
  }
}

void TaskPool::push(Engine::Queue which, Task task, bool awaited) {
  TaskQueue& into = queue(which);
  (awaited ? into.awaited : into.ordinary).push_back({std::move(task), ++last_serial_});
  ++into.queued;
}

Runnable TaskPool::runnable() const {
  const auto& [copies, blocking, relays, callbacks, handlers] = queues_;
  return {.steps = !steps_.empty(),
          .tasks = relays.can_start() || callbacks.can_start() || handlers.can_start(),
          .long_tasks = copies.can_start() || blocking.can_start()};
}

bool TaskPool::drained() const {
  return running_ == 0 && steps_.empty() && std::ranges::none_of(queues_, &TaskQueue::can_start);
}

Task TaskPool::start_step() {
  Task step = std::move(steps_.front());
  steps_.pop_front();
  ++running_;
  return step;
}

Task TaskPool::start_task(WorkerThread& worker, Clock::time_point now) {
  TaskQueue& from = *std::ranges::find_if(queues_, &TaskQueue::can_start);
  const bool ordinary_is_next =
      from.ordinary_may_start() &&
      (from.awaited.empty() || from.ordinary.front().serial < from.awaited.front().serial);
  Deque<TaskQueue::Entry>& entries = ordinary_is_next ? from.ordinary : from.awaited;
  Task task = std::move(entries.front().task);
  entries.pop_front();
  --from.queued;
  ++from.running;
  ++running_;
  from.last_start = now;
  from.may_exceed_limit = false;
  worker.queue = &from;
  return task;
}

void TaskPool::finish_task(WorkerThread& worker) {
  TaskQueue& from = *std::exchange(worker.queue, nullptr);
  --from.running;
  --running_;
  if (std::exchange(worker.blocks, 0) > 0) --from.blocked;
  ++worker.serial;
  if (from.on_idle.empty() || !from.idle()) return;
  for (const Task& action : std::exchange(from.on_idle, {})) action();
}

void TaskPool::allow_callback_if_stalled(Clock::time_point now) {
  TaskQueue& callbacks = queue(Engine::Queue::kCallbacks);
  callbacks.may_exceed_limit = callbacks.running - callbacks.blocked < TaskQueue::kMostBlocked &&
                               now - callbacks.last_start > kLongestCallbackStall;
}

void TaskPool::add_worker(const EngineCore& engine, const std::function<void(WorkerThread&)>& body) {
  std::list<WorkerThread> added(1);
  added.front().engine = &engine;
  added.front().thread = std::thread(body, std::ref(added.front()));
  workers_.splice(workers_.end(), added);
}

std::thread TaskPool::take_thread() {
  for (WorkerThread& worker : workers_) {
    if (worker.thread.joinable()) return std::move(worker.thread);
  }
  return {};
}

}  // namespace tensorway::detail
