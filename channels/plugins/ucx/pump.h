#pragma once

#include <functional>
#include <optional>

#include "worker.h"

namespace tensorway::ucx {

/// Has the engine drive one worker. Owned by the progress lock; the worker runs outside it, in steps.
///
/// While there is traffic, whichever thread polls gives the worker turns. After `Config::spin` without any,
/// the worker is armed and its descriptor watched.
class Pump final : public std::enable_shared_from_this<Pump>, Pollable {
 public:
  /// `on_broken` comes at most once, never from inside a method, and not after `close`. By then the pump is
  /// closing itself.
  Pump(Engine& engine, Clock::duration spin, Callback<void(const Error&)> on_broken)
      : engine_(engine), spin_(spin), on_broken_(std::move(on_broken)) {}

  /// These two come first, in this order, each after the one before has succeeded. `make` may block.
  void open(std::function<std::unique_ptr<Worker>()> make, Callback<void(Bytes address)> on_open);
  void connect(std::vector<std::byte> peer_address, Task on_connected);

  /// Not after `close`.
  void post(Message message);
  /// UCX may end a send before all of it has left, so the pump keeps going until the peer has confirmed.
  void hold();
  void release();

  /// Ends every message as soon as the worker is gone. Repeatable.
  void close();

  [[nodiscard]] bool closed() const { return closed_; }
  [[nodiscard]] bool held() const { return holds_ > 0; }
  /// Rises for as long as bytes move.
  [[nodiscard]] std::uint64_t fruitful_turns() const { return fruitful_turns_; }

 private:
  enum class State {
    kIdle,     ///< Nothing to do, and not armed yet: the next transfer need not wake anybody.
    kDue,      ///< Wants a turn.
    kBusy,     ///< A step or task has the worker.
    kArmed,    ///< The descriptor will tell.
    kNapping,  ///< UCX has work that makes no headway, and so cannot be armed. The timer will tell.
  };

  bool poll() override;
  bool arm() override { return state_ != State::kDue; }
  void disarm() override {}

  void offload(Task work, Task on_success);
  void wake();
  void turn(bool wanted);
  State work(bool wanted, Messages& ended, bool& moved);
  void enter(State state);
  void fail(const Error& reason);
  void shut_down();

  Engine& engine_;
  const Clock::duration spin_;
  Callback<void(const Error&)> on_broken_;
  State state_ = State::kIdle;
  bool closed_ = false;
  std::size_t holds_ = 0;
  /// Posted and not ended.
  std::size_t messages_ = 0;
  std::uint64_t fruitful_turns_ = 0;
  Messages queued_;
  std::optional<FdWatch> watch_;
  Engine::TimerId timer_;

  // These belong to the step or task while the state is `kBusy`.
  std::unique_ptr<Worker> worker_;
  Messages taken_;
  Clock::time_point last_moved_;
  Clock::time_point no_spin_until_;
  int refusals_ = 0;
};

}  // namespace tensorway::ucx
