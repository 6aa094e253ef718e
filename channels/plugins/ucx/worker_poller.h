#pragma once

#include <optional>

#include "worker.h"

namespace tensorway::ucx {

/// Has the engine drive one worker. Owned by the progress lock; the worker runs outside it, in steps.
///
/// While there is traffic, whichever thread polls gives the worker turns. After `Config::spin` without any,
/// the worker is armed and its descriptor watched.
class WorkerPoller final : public std::enable_shared_from_this<WorkerPoller>, Pollable {
 public:
  /// `worker` is connected. `on_broken` comes at most once, never from inside a method, and not after
  /// `close`. By then the poller has a `failure` and is closing itself.
  WorkerPoller(Engine& engine, std::shared_ptr<Worker> worker, Clock::duration spin, Task on_broken);

  /// Not after `close`.
  void post(Message message);
  /// UCX may end a send before all of it has left, so the poller keeps going until the peer has confirmed.
  void hold() { ++holds_; }
  void release();

  /// Ends every message as soon as the worker is gone. Repeatable.
  void close();

  [[nodiscard]] bool closed() const { return closed_; }
  [[nodiscard]] bool held() const { return holds_ > 0; }
  [[nodiscard]] const Failure& failure() const { return failure_; }
  /// Counts the turns in which bytes moved.
  [[nodiscard]] std::uint64_t progress() const { return progress_; }

 private:
  enum class State {
    kIdle,     ///< Nothing to do, but not armed yet, so the next transfer need not wake a thread.
    kDue,      ///< Wants a turn.
    kBusy,     ///< A step or task has the worker.
    kArmed,    ///< Waits for the worker's descriptor to turn readable.
    kNapping,  ///< UCX has stalled work, and so cannot be armed. Waits for the timer.
  };

  bool poll() override;
  bool arm() override { return state_ != State::kDue; }
  void disarm() override {}

  void wake();
  void turn(bool keep_spinning);
  State work(bool keep_spinning, Messages& ended, bool& moved);
  void enter(State state);
  void shut_down();

  Engine& engine_;
  const Clock::duration spin_;
  const Task on_broken_;
  Failure failure_;
  State state_ = State::kIdle;
  bool closed_ = false;
  std::size_t holds_ = 0;
  /// Posted and not ended.
  std::size_t messages_ = 0;
  std::uint64_t progress_ = 0;
  Messages queued_;
  std::optional<FdWatch> watch_;
  Engine::TimerId timer_;

  // These belong to the step or task while the state is `kBusy`.
  std::shared_ptr<Worker> worker_;
  Messages taken_;
  Clock::time_point last_moved_;
  Clock::time_point no_spin_until_;
  /// How often in a row UCX has refused to be armed.
  int refusals_ = 0;
};

}  // namespace tensorway::ucx
