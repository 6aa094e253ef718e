#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "tensorway/callback.h"
#include "tensorway/config.h"
#include "tensorway/future.h"

namespace tensorway {

using Task = Callback<void()>;

/// What a context offers its backends: the progress lock, timers, and ways to run work outside the lock.
///
/// The lock owns all protocol state of the context, and every method needs it unless it says otherwise. Code
/// under the lock never blocks and never runs users' code; it queues that work instead.
class Engine : public std::enable_shared_from_this<Engine> {
 public:
  /// Not recursive. Unlocking wakes a thread if queued work needs one, then runs what was deferred.
  class Lock {
   public:
    /// Throws `Closed` in a forked child.
    explicit Lock(Engine& engine) : engine_(engine) { engine.lock(); }
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() { engine_.unlock(); }

   private:
    Engine& engine_;
  };

  /// Tasks that only the context's worker threads run, in order of priority.
  enum class Queue {
    /// Parts of a large copy. Up to `copy_threads` - 1 run at once.
    kCopies,
    /// Work that may block, such as loading a library. Any number run at once.
    kBlocking,
    /// The library's own follow-up work, which users' callbacks may be waiting for. Any number run at once.
    kContinuations,
    /// Users' callbacks.
    kCallbacks,
    /// Users' request handlers.
    kHandlers,
  };

  struct TimerId {
    Clock::time_point when;
    std::uint64_t serial = 0;
    bool operator<(const TimerId& other) const {
      return when != other.when ? when < other.when : serial < other.serial;
    }
  };

  /// Runs `task` on this thread right after it unlocks. For allocators and deleters.
  virtual void defer(Task task) = 0;
  /// Drops `object` right after unlocking, so it may be one whose method is still on the stack.
  virtual void dispose(std::shared_ptr<void> object) = 0;
  /// Runs `step` unlocked on whichever thread polls, a user's waiting thread too. For copies of about a
  /// megabyte at most; no code of the user's.
  virtual void post_step(Task step) = 0;
  /// Set `awaited` if another thread, here or on a peer, is blocked until `task` has run. Once hundreds of
  /// the queue's tasks are blocked, only awaited ones start.
  void post(Queue queue, Task task, bool awaited = false) { enqueue(queue, std::move(task), awaited); }

  /// `action` runs, and is destroyed, under the lock.
  virtual TimerId start_timer(Clock::duration delay, Task action) = 0;
  /// Does nothing if the timer has fired or was never started.
  virtual void cancel_timer(TimerId& timer) = 0;

  /// Polls for something that cannot wake a thread, such as a device's event. Calls `test`, unlocked and on
  /// one thread at a time, until it returns true or throws; then `done`, locked, with what `test` threw. Both
  /// are destroyed unlocked. Closing the context waits for it, so `test` must end once its pipe has.
  virtual void watch(std::function<bool()> test, Callback<void(const Failure&)> done) = 0;

  /// Writes the line after unlocking, since a full stderr blocks.
  virtual void log(LogLevel level, std::string text) = 0;
  /// Without the lock.
  virtual void log_now(LogLevel level, std::string_view text) const = 0;
  /// Whether this process is a forked child of the one that made the engine. Needs no lock.
  [[nodiscard]] virtual bool inherited() const noexcept = 0;

 protected:
  ~Engine() = default;

 private:
  virtual void lock() = 0;
  virtual void unlock() noexcept = 0;
  virtual void enqueue(Queue queue, Task task, bool awaited) = 0;
};

}  // namespace tensorway
