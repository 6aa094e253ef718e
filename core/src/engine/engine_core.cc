#include "tensorway/detail/engine_core.h"

#include <sched.h>
#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <cassert>
#include <system_error>

#include "engine/event_poller.h"
#include "engine/reactor.h"
#include "engine/task_pool.h"

namespace tensorway::detail {
namespace {

/// How often a thread tries the lock before it blocks, and how long a poller makes way for it.
constexpr int kLockSpins = 200;

#ifndef NDEBUG
thread_local bool holds_a_progress_lock = false;
#endif

void relax_cpu() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

spdlog::level::level_enum spdlog_level(LogLevel level) {
  using namespace spdlog::level;
  return std::array{debug, info, warn, err, off}[static_cast<std::size_t>(level)];
}

std::unique_ptr<spdlog::logger> make_logger(LogLevel level) {
  // The sinks that lock share one mutex in the whole process, which a fork could leave locked.
  auto logger =
      std::make_unique<spdlog::logger>("tensorway", std::make_shared<spdlog::sinks::stderr_sink_st>());
  logger->set_pattern("[%H:%M:%S.%e %n %P] %l: %v");
  logger->set_level(spdlog_level(level));
  return logger;
}

}  // namespace

EngineCore::EngineCore(const Config& config)
    : generation_(fork_generation()),
      logger_(make_logger(config.log)),
      reactor_(std::make_unique<Reactor>()),
      pool_(std::make_unique<TaskPool>(config)),
      policy_(std::make_unique<WakePolicy>(Tuning{.spin = config.spin})),
      event_poller_(std::make_unique<EventPoller>(*this, config.spin)) {}

EngineCore::~EngineCore() = default;

void EngineCore::lock() {
  refuse_if_inherited();
  assert(!std::exchange(holds_a_progress_lock, true) &&
         "users' code, or a deleter, ran under the progress lock");
  if (mutex_.try_lock()) return;
  // The holder is most likely a poller, which lets go within a microsecond.
  contenders_.fetch_add(1, std::memory_order_relaxed);
  for (int spins = 0; !mutex_.try_lock(); ++spins) {
    if (spins == kLockSpins) {
      mutex_.lock();
      break;
    }
    relax_cpu();
  }
  contenders_.fetch_sub(1, std::memory_order_relaxed);
}

void EngineCore::unlock() noexcept {
  flush();
  if (!stopped_) update_wakeups();
  const Vector<std::shared_ptr<void>> disposed = std::move(disposed_);
  Vector<Task> deferred = std::move(deferred_);
  mutex_.unlock();
  assert(std::exchange(holds_a_progress_lock, false));
  for (Task& task : deferred) run(task);
}

void EngineCore::flush() {
  do {
    // NOLINTNEXTLINE(modernize-loop-convert): a task may add to the list
    for (std::size_t i = 0; i < before_unlock_.size(); ++i) Task(std::move(before_unlock_[i]))();
    before_unlock_.clear();
    if (!stopped_) reactor_->flush();
  } while (!before_unlock_.empty());
}

void EngineCore::update_wakeups() {
  const Runnable runnable = pool_->runnable();
  const Wakeups wanted = policy_->wakeups(runnable);
  const bool missed_traffic = !reactor_->arm(wanted);
  // The last sleeper may not leave for a task if no thread can replace it. It tries again whenever it wakes.
  const bool can_work = !pool_->out_of_threads || pool_->sleepers > 1 || runnable.steps;
  const bool may_end = policy_->stopping() && pool_->drained() && !wanted.waiter_listens;
  if (!missed_traffic && !(wanted.wake_worker && can_work) && !may_end) return;
  if (pool_->sleepers == 0) {
    ensure_sleeper();
  } else if (!std::exchange(pool_->wakeup_pending, true)) {
    reactor_->wake_worker();
  }
}

bool EngineCore::ensure_sleeper() {
  if (pool_->sleepers == 0) {
    try {
      pool_->add_worker(*this, [self = shared_from_this()](WorkerThread& worker) { of(*self).work(worker); });
    } catch (const std::system_error& error) {
      if (!std::exchange(pool_->out_of_threads, true))
        log(LogLevel::kError, std::string("cannot start a thread: ") + error.what());
      return false;
    }
    pool_->sleepers = 1;
    pool_->wakeup_pending = true;
    pool_->out_of_threads = false;
  }
  return true;
}

void EngineCore::run(Task& task) const noexcept {
  assert(!holds_a_progress_lock);
  try {
    task();
  } catch (const std::exception& error) {
    log_now(LogLevel::kError, std::string("a callback threw: ") + error.what());
  } catch (...) {
    log_now(LogLevel::kError, "a callback threw something that is no std::exception");
  }
  task = {};
}

void EngineCore::pause(ThreadState& thread, Action action) const {
  // Locking again at once would starve a thread that wants to send.
  const auto contended = [this] { return contenders_.load(std::memory_order_relaxed) > 0; };
  for (int spins = 0; spins < kLockSpins && contended(); ++spins) relax_cpu();
  if (action == Action::kSpin && !contended()) return relax_cpu();
  const Clock::time_point before = Clock::now();
  sched_yield();
  thread.yielded = Clock::now() - before;
}

void EngineCore::post_step(Task step) {
  stopped_ ? defer(std::move(step)) : pool_->push_step(std::move(step));
}

void EngineCore::enqueue(Queue queue, Task task, bool awaited) {
  stopped_ ? defer(std::move(task)) : pool_->push(queue, std::move(task), awaited);
}

void EngineCore::set_limit(Queue queue, std::size_t running) { pool_->queue(queue).limit = running; }

bool EngineCore::idle(Queue queue) const { return pool_->queue(queue).idle(); }

void EngineCore::when_idle(Queue queue, Task action) {
  pool_->queue(queue).on_idle.push_back(std::move(action));
}

BlockedTask EngineCore::mark_blocked() {
  WorkerThread* self = current_worker();
  if (self == nullptr || self->queue == nullptr) return {};
  policy_->task_blocked(self->state);
  if (self->blocks++ == 0) ++self->queue->blocked;
  return {self, self->serial};
}

void EngineCore::mark_unblocked(BlockedTask& task) {
  WorkerThread* worker = std::exchange(task.worker, nullptr);
  if (worker != nullptr && worker->serial == task.serial && --worker->blocks == 0) --worker->queue->blocked;
}

bool EngineCore::should_batch() {
  const WorkerThread* self = current_worker();
  return policy_->should_batch(self == nullptr ? nullptr : &self->state, pool_->runnable(), Clock::now);
}

Engine::TimerId EngineCore::start_timer(Clock::duration delay, Task action) {
  return reactor_->start_timer(after(Clock::now(), delay), std::move(action));
}

void EngineCore::cancel_timer(TimerId& timer) { reactor_->cancel_timer(timer); }

void EngineCore::watch(std::function<bool()> test, Callback<void(const Failure&)> done) {
  event_poller_->add(std::move(test), std::move(done));
}

void EngineCore::start() {
  const Lock lock(*this);
  if (ensure_sleeper()) return;
  stopped_ = true;
  throw Overloaded("cannot start a thread; the process is at its limit");
}

void EngineCore::stop() {
  {
    const Lock lock(*this);
    if (!policy_->stopping() && !stopped_) reactor_->wake_waiter();
    policy_->stop();
  }
  if (on_own_thread() || in_step()) return;
  const std::lock_guard joining(join_mutex_);
  // A thread that has not ended may start another, so look again after each.
  for (;;) {
    std::thread thread;
    {
      const Lock lock(*this);
      thread = pool_->take_thread();
    }
    if (!thread.joinable()) return;
    thread.join();
  }
}

bool EngineCore::inherited() const noexcept { return generation_ != fork_generation(); }

void EngineCore::refuse_if_inherited() const {
  if (inherited()) throw Closed("this object was inherited through fork(); make a new context in the child");
}

void EngineCore::log(LogLevel level, std::string text) {
  if (logger_->should_log(spdlog_level(level)))
    defer([this, level, text = std::move(text)] { log_now(level, text); });
}

void EngineCore::log_now(LogLevel level, std::string_view text) const {
  if (inherited()) return;
  const std::lock_guard lock(log_mutex_);
  logger_->log(spdlog_level(level), "{}", text);
}

}  // namespace tensorway::detail
