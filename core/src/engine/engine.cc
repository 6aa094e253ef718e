#include "tensorway/backend/engine.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <cassert>
#include <system_error>

#include "engine/lookout.h"
#include "engine/reactor.h"
#include "engine/threads.h"

namespace tensorway {
namespace {

constexpr std::size_t kCallbackThreads = 16;
constexpr int kLockSpins = 200;

#ifndef NDEBUG
thread_local bool holds_a_progress_lock = false;
#endif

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

Engine::Lock::Lock(Engine& engine) : engine_(engine) {
  engine.refuse_if_inherited();
  assert(!std::exchange(holds_a_progress_lock, true) &&
         "users' code, or a deleter, ran under the progress lock");
  if (engine.mutex_.try_lock()) return;
  // The holder is most likely a poller, which lets go within a microsecond.
  engine.contenders_.fetch_add(1, std::memory_order_relaxed);
  for (int spins = 0; !engine.mutex_.try_lock(); ++spins) {
    if (spins == kLockSpins) {
      engine.mutex_.lock();
      break;
    }
    detail::relax_cpu();
  }
  engine.contenders_.fetch_sub(1, std::memory_order_relaxed);
}

Engine::Lock::~Lock() {
  engine_.settle();
  const detail::Vector<std::shared_ptr<void>> disposed = std::move(engine_.disposed_);
  detail::Vector<Task> deferred = std::move(engine_.deferred_);
  engine_.mutex_.unlock();
  assert(std::exchange(holds_a_progress_lock, false));
  for (Task& task : deferred) engine_.run(task);
}

Engine::Engine(const Config& config)
    : generation_(fork_generation()),
      spin_(config.spin),
      logger_(make_logger(config.log)),
      reactor_(std::make_unique<detail::Reactor>()),
      lookout_(std::make_unique<detail::Lookout>(*this, spin_)) {
  set_limit(Queue::kCopies, config.copy_threads - 1);
  set_limit(Queue::kRelays, SIZE_MAX);
  set_limit(Queue::kCallbacks, kCallbackThreads);
}

Engine::~Engine() {
  // Left only if `stop` was called from one of them. Each has let go of the engine, so it is about to end.
  for (const auto& worker : workers_) {
    if (worker->thread.joinable()) worker->thread.detach();
  }
}

void Engine::run(Task& task) const noexcept {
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

void Engine::settle() {
  if (stopped_) return;
  reactor_->flush();

  bool needed = watch_ == Watch::kVacant;
  bool work_waits = queue(Queue::kCopies).runnable();
  if (poller_ != nullptr || lessee_ != nullptr || waiter_expected_) {
    reactor_->mute();
  } else {
    needed |= !reactor_->unmute();
  }
  if (lessee_ != nullptr || waiter_expected_) needed |= !ticking_;
  if (lessee_ == nullptr) {
    work_waits |= poller_ == nullptr && !steps_.empty();
    work_waits |= (poller_ == nullptr || !poller_is_worker_) && runnable_queue() != nullptr;
  }
  // Without a successor the watcher could not leave for the work; it tries again whenever it wakes.
  needed |= work_waits && (!out_of_threads_ || !idle_.empty());
  needed |= !timers_.empty() && timers_.begin()->first.when < watch_until_;
  needed |= stopping_ && busy_ == 0;
  if (needed) summon();
}

void Engine::summon() {
  if (watch_ == Watch::kVacant) return promote();
  if (watch_ != Watch::kAsleep) return;
  watch_ = Watch::kSignalled;
  reactor_->wake();
}

void Engine::promote() {
  if (!idle_.empty()) {
    // The one that ran last has the warmest caches.
    detail::Worker& worker = *idle_.back();
    idle_.pop_back();
    worker.idle = false;
    worker.promised = true;
    worker.parker.unpark();
  } else {
    detail::Worker& worker = *workers_.emplace_back(std::make_unique<detail::Worker>(*this));
    try {
      worker.thread = std::thread([self = shared_from_this(), &worker] { self->work(worker); });
    } catch (const std::system_error& error) {
      workers_.pop_back();
      if (!std::exchange(out_of_threads_, true))
        log(LogLevel::kError, std::string("cannot start a thread: ") + error.what());
      return;
    }
  }
  out_of_threads_ = false;
  watch_ = Watch::kPromised;
}

bool Engine::watch_is_covered() {
  if (watch_ == Watch::kVacant) promote();
  // Once the engine is stopping nothing is left to watch for, and the last tasks must run.
  return watch_ != Watch::kVacant || stopping_;
}

Task Engine::TaskQueue::take() {
  const bool in_turn =
      ordinary_may_start() && (awaited.empty() || ordinary.front().serial < awaited.front().serial);
  detail::Deque<Entry>& from = in_turn ? ordinary : awaited;
  Task task = std::move(from.front().task);
  from.pop_front();
  return task;
}

Engine::TaskQueue* Engine::runnable_queue() {
  for (TaskQueue& candidate : queues_) {
    if (candidate.runnable()) return &candidate;
  }
  return nullptr;
}

void Engine::post_step(Task step) {
  if (stopped_) return defer(std::move(step));
  steps_.push_back(std::move(step));
}

void Engine::post(Queue which, Task task, bool awaited) {
  if (stopped_) return defer(std::move(task));
  TaskQueue& into = queue(which);
  (awaited ? into.awaited : into.ordinary).push_back({std::move(task), ++into.last_serial});
}

void Engine::set_limit(Queue which, std::size_t running) { queue(which).limit = running; }

bool Engine::idle(Queue which) const {
  const TaskQueue& asked = queues_[static_cast<std::size_t>(which)];
  return asked.ordinary.empty() && asked.awaited.empty() && asked.running == 0;
}

void Engine::when_idle(Queue which, Task action) { queue(which).on_idle.push_back(std::move(action)); }

Engine::TimerId Engine::start_timer(Clock::duration delay, Task action) {
  const TimerId id{detail::after(Clock::now(), delay), ++last_timer_};
  timers_.emplace_hint(timers_.end(), id, std::move(action));
  return id;
}

void Engine::cancel_timer(TimerId& timer) {
  if (timer.serial != 0) timers_.erase(std::exchange(timer, {}));
}

void Engine::watch(std::function<bool()> test, Callback<void(const Failure&)> done) {
  lookout_->add(std::move(test), std::move(done));
}

void Engine::start() {
  const Lock lock(*this);
  if (watch_is_covered()) return;
  stopped_ = true;
  throw Overloaded("cannot start a thread; the process is at its limit");
}

void Engine::stop() {
  {
    const Lock lock(*this);
    stopping_ = true;
  }
  if (on_own_thread() || in_step()) return;
  const std::lock_guard joining(join_mutex_);
  // A thread that has not ended may start another, so look again after each.
  for (std::size_t index = 0;; ++index) {
    std::thread thread;
    {
      const Lock lock(*this);
      if (index == workers_.size()) return;
      thread = std::move(workers_[index]->thread);
    }
    if (thread.joinable()) thread.join();
  }
}

bool Engine::inherited() const noexcept { return generation_ != fork_generation(); }

void Engine::refuse_if_inherited() const {
  if (inherited()) throw Closed("this object was inherited through fork(); make a new context in the child");
}

void Engine::log(LogLevel level, std::string text) {
  if (logger_->should_log(spdlog_level(level)))
    defer([this, level, text = std::move(text)] { log_now(level, text); });
}

void Engine::log_now(LogLevel level, std::string_view text) const {
  if (inherited()) return;
  const std::lock_guard lock(log_mutex_);
  logger_->log(spdlog_level(level), "{}", text);
}

}  // namespace tensorway
