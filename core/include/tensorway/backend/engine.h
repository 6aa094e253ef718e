#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <vector>

#include "tensorway/callback.h"
#include "tensorway/config.h"
#include "tensorway/future.h"

namespace spdlog {
class logger;
}

namespace tensorway {

namespace detail {
class Backoff;
class Lookout;
class Reactor;
struct Worker;
}  // namespace detail

using Task = Callback<void()>;

/// The progress engine of one context: its lock, its threads and the work that they share.
/// docs/architecture.md explains the roles.
///
/// All protocol state of a context is owned by this one lock, and every method needs it unless it says
/// otherwise. Code under the lock never blocks and never runs users' code; it queues that instead.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  /// Not recursive. Unlocking wakes whichever thread the new state needs, then runs what was deferred.
  class Lock {
   public:
    /// Throws `Closed` in a forked child.
    explicit Lock(Engine& engine);
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock();

   private:
    Engine& engine_;
  };

  /// Work that only the engine's own threads run, in order of urgency. Relays have no limit.
  enum class Queue { kCopies, kRelays, kCallbacks, kHandlers };

  struct TimerId {
    Clock::time_point when;
    std::uint64_t serial = 0;
    bool operator<(const TimerId& other) const {
      return when != other.when ? when < other.when : serial < other.serial;
    }
  };

  /// While it lasts, a task that waits for something does not count towards its queue's limit.
  struct Loan {
    detail::Worker* worker = nullptr;
    std::uint64_t task = 0;
  };

  /// Runs `task` on this thread right after it unlocks. For allocators and deleters.
  void defer(Task task) { deferred_.push_back(std::move(task)); }
  /// Drops `object` right after unlocking, so it may be one whose method is still on the stack.
  void dispose(std::shared_ptr<void> object) {
    if (object) disposed_.push_back(std::move(object));
  }
  /// Runs `step` unlocked on whichever thread polls, a user's waiting thread too. For copies of about a
  /// megabyte at most; no code of the user's.
  void post_step(Task step);
  /// `awaited` marks a task that another thread, here or on a peer, is held up by. Only those start once
  /// hundreds of the queue's tasks are on loan.
  void post(Queue queue, Task task, bool awaited = false);

  /// `action` runs, and is destroyed, under the lock.
  TimerId start_timer(Clock::duration delay, Task action);
  /// Does nothing if the timer has fired or was never started.
  void cancel_timer(TimerId& timer);

  /// Calls `test`, without the lock and on one thread at a time, until it returns true or throws; then
  /// `done`, under the lock, with what it threw. For a device's events, which cannot wake anybody. Both are
  /// destroyed outside the lock. `stop` waits for it, so `test` must come to an end once its pipe has.
  void watch(std::function<bool()> test, Callback<void(const Failure&)> done);

  /// Writes the line after unlocking, since a full stderr blocks.
  void log(LogLevel level, std::string text);

  // These need no lock.
  [[nodiscard]] bool inherited() const noexcept;
  void refuse_if_inherited() const;
  [[nodiscard]] bool on_own_thread() const;
  void log_now(LogLevel level, std::string_view text) const;

  // The rest is for the library itself, not for backends.

  explicit Engine(const Config& config);
  ~Engine();

  /// Without the lock. Starts the first thread, or throws `Overloaded`. The threads keep the engine alive
  /// until `stop`.
  void start();
  /// Without the lock. Lets the threads end once no work is left, and waits for that unless called from
  /// inside that work.
  void stop();

  void set_limit(Queue queue, std::size_t running);
  /// Whether no task of `queue` is queued or running.
  [[nodiscard]] bool idle(Queue queue) const;
  /// Runs `action` under the lock when `queue`, which is not idle now, next is.
  void when_idle(Queue queue, Task action);

  /// Has no effect unless the calling thread is in one of this engine's tasks.
  Loan lend();
  void end_loan(Loan& loan);

  /// Notes that this thread sends a message. True if more are about to follow, and a thread is about to poll
  /// that can write them all at once.
  bool in_burst();

  detail::Reactor& reactor() { return *reactor_; }

 private:
  friend struct detail::FutureState;
  friend class detail::Backoff;

  struct TaskQueue {
    static constexpr std::size_t kMostLoans = 512;

    struct Entry {
      Task task;
      std::uint64_t serial = 0;
    };
    /// Together they are one queue, in the order of their serials.
    detail::Deque<Entry> ordinary;
    detail::Deque<Entry> awaited;
    std::uint64_t last_serial = 0;
    std::size_t limit = 0;
    /// Started and not finished; `counted` leaves out those on loan.
    std::size_t running = 0;
    std::size_t counted = 0;
    Clock::time_point last_start;
    /// One more may start, over the limit.
    bool relieved = false;
    std::vector<Task> on_idle;

    [[nodiscard]] bool ordinary_may_start() const {
      return !ordinary.empty() && running - counted < kMostLoans;
    }
    [[nodiscard]] bool runnable() const {
      return (counted < limit || relieved) && (!awaited.empty() || ordinary_may_start());
    }
    Task take();
  };

  /// Who sleeps on the descriptors and timers.
  enum class Watch { kVacant, kPromised, kAsleep, kSignalled };
  enum class Action { kPause, kStep, kTask, kWatch, kIdle, kExit };

  TaskQueue& queue(Queue which) { return queues_[static_cast<std::size_t>(which)]; }
  TaskQueue* runnable_queue();

  // engine.cc: locking, and who must be awake.
  void settle();
  void summon();
  void promote();
  /// Whether somebody else will watch, if this thread leaves for other work.
  bool watch_is_covered();
  void run(Task& task) const noexcept;

  // engine_workers.cc: the engine's own threads.
  void work(detail::Worker& self);
  Action choose(detail::Worker& self, detail::Backoff& backoff, Clock::time_point now, Task& next);
  Action start_task(detail::Worker& self, Queue which, Clock::time_point now, Task& next);
  void finish_task(detail::Worker& self, Clock::time_point now);
  bool finish_watch(Clock::time_point now);
  void relieve_callbacks(Clock::time_point now);
  Action rest(detail::Worker& self, Clock::time_point now);
  [[nodiscard]] detail::Worker* current_worker() const;

  // engine_wait.cc: a thread that waits for a future.
  bool wait(detail::FutureState& future, Timeout timeout, InterruptCheck check, Clock::duration slack);
  /// Returns false once this thread should park instead.
  bool poll_for(const detail::FutureState& future, Clock::time_point now, Clock::time_point until,
                Clock::duration slack);
  void park_for(detail::FutureState& future, Clock::time_point until);
  void expect_next_wait(Clock::time_point now);
  Task take_step();
  [[nodiscard]] bool in_step() const;

  const std::uint32_t generation_;
  const Clock::duration spin_;
  const std::unique_ptr<spdlog::logger> logger_;
  std::mutex mutex_;
  std::mutex join_mutex_;
  mutable std::mutex log_mutex_;

  // Hints between spinning threads; not under the lock.
  std::atomic<int> contenders_ = 0;
  std::atomic<bool> crowded_ = false;
  std::atomic<Clock::time_point> no_spin_until_{};

  std::unique_ptr<detail::Reactor> reactor_;
  const std::unique_ptr<detail::Lookout> lookout_;
  detail::Vector<Task> deferred_;
  detail::Vector<std::shared_ptr<void>> disposed_;
  detail::Deque<Task> steps_;
  std::array<TaskQueue, 4> queues_;
  /// Steps and tasks that are running.
  std::size_t busy_ = 0;
  detail::Map<TimerId, Task> timers_;
  std::uint64_t last_timer_ = 0;

  std::vector<std::unique_ptr<detail::Worker>> workers_;
  std::vector<detail::Worker*> idle_;

  /// The one thread that spins: a waiter, or one of ours.
  const void* poller_ = nullptr;
  bool poller_is_worker_ = false;
  Clock::time_point poller_seen_;
  /// Whether the whole of `spin_` is worth spending: false after a spin in vain, until traffic comes so soon
  /// after the start of one that the whole would have caught it.
  bool patient_ = true;
  Clock::time_point vain_spin_began_;
  /// One of our threads that is in a task which should be short, and will poll again right after it.
  detail::Worker* lessee_ = nullptr;
  /// How many waits in a row began right after the one before had ended, and when the last one did. After a
  /// long streak the next wait is expected, and traffic need not wake the watcher in between.
  std::size_t wait_streak_ = 0;
  Clock::time_point wait_ended_;
  bool waiter_expected_ = false;
  /// Likewise of the sends of users' threads, with no wait in between.
  std::size_t send_streak_ = 0;
  Clock::time_point last_send_;
  bool leased_lately_ = false;
  bool tasks_are_short_ = true;

  Watch watch_ = Watch::kVacant;
  bool ticking_ = false;
  Clock::time_point watch_until_;

  bool out_of_threads_ = false;
  bool stopping_ = false;
  bool stopped_ = false;
};

}  // namespace tensorway
