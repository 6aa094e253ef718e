#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <variant>

#include "tensorway/callback.h"
#include "tensorway/error.h"

namespace tensorway {

using Clock = std::chrono::steady_clock;

/// A limit on how long an operation may take. Empty means none.
using Timeout = std::optional<Clock::duration>;

/// Run by a blocked thread about every 50 ms, with no lock held. It may throw to abandon the wait; the
/// operation itself carries on.
using InterruptCheck = void (*)();

class Engine;

namespace detail {

struct FutureAccess;
struct Waiter;
template <typename T>
class Promise;

/// Written under the progress lock; once `done` is set, the outcome may be read without it.
struct FutureState {
  explicit FutureState(std::shared_ptr<Engine> owner) : engine(std::move(owner)) {}

  /// See `Future::on_done` and `FutureAccess`.
  enum class Run : std::uint8_t { kAsCallback, kAsContinuation, kOnUnlock };

  bool wait(Timeout timeout, InterruptCheck check);
  void on_done(Callback<void()> callback, Run how = Run::kAsCallback);
  void finish(Failure outcome);

  std::shared_ptr<Engine> engine;
  std::atomic<bool> done = false;
  /// Whether the value has been moved out.
  std::atomic<bool> taken = false;
  /// How many `Future`s refer to this.
  std::atomic<std::uint32_t> handles = 0;
  Failure failure;
  struct Listener {
    Callback<void()> callback;
    Run how = Run::kAsCallback;
  };
  Vector<Listener> listeners;
  Vector<Waiter*> waiters;
};

template <typename T>
struct ValueState : FutureState {
  using FutureState::FutureState;
  std::optional<std::conditional_t<std::is_void_v<T>, std::monostate, T>> value;
};

}  // namespace detail

/// The one result of an operation: a value or an `Error`. Copies share the result; any thread may use them.
/// Dropping a future does not cancel its operation.
template <typename T>
class Future {
 public:
  /// Refers to no operation: only `valid()` and assignment may be used.
  Future() = default;
  Future(const Future& other) noexcept : Future(other.state_) {}
  Future(Future&& other) noexcept = default;
  Future& operator=(Future other) noexcept {
    state_.swap(other.state_);
    return *this;
  }
  ~Future() {
    if constexpr (!std::is_void_v<T>) {
      if (state_) state_->handles.fetch_sub(1, std::memory_order_release);
    }
  }

  [[nodiscard]] bool valid() const { return state_ != nullptr; }
  [[nodiscard]] bool done() const { return state_->done.load(std::memory_order_acquire); }

  /// Blocks until `done()`, moving the context's traffic meanwhile. Does not throw the operation's error.
  void wait(InterruptCheck check = nullptr) const {
    if (!done()) state_->wait(std::nullopt, check);
  }

  /// Returns `done()`. Giving up on the wait leaves the operation running.
  [[nodiscard]] bool wait_for(Clock::duration timeout, InterruptCheck check = nullptr) const {
    return done() || state_->wait(timeout, check);
  }

  /// Waits, then gives the error if there is one.
  [[nodiscard]] const Failure& failure() const {
    wait();
    return state_->failure;
  }

  /// Waits, then throws the error or gives the value, which lives as long as any copy of this future.
  std::add_lvalue_reference_t<T> get() const& {
    if (failure()) failure()->raise();
    if constexpr (!std::is_void_v<T>) {
      if (state_->taken.load(std::memory_order_relaxed)) refuse_taken();
      return *state_->value;
    }
  }

  /// On a temporary. Copies the value if another future shares it, and else takes it. A value that cannot be
  /// copied is always taken.
  T get() && {
    if constexpr (std::is_copy_constructible_v<T>) {
      wait();
      if (state_->handles.load(std::memory_order_acquire) > 1) return get();
    }
    return take();
  }

  /// Waits, then throws the error or moves the value out. After that, `get` and `take` throw
  /// `InvalidArgument` on every copy of this future.
  T take() const {  // NOLINT(modernize-use-nodiscard): it may be void
    if constexpr (std::is_void_v<T>) {
      return get();
    } else {
      T& value = get();
      if (state_->taken.exchange(true)) refuse_taken();
      return std::move(value);
    }
  }

  /// Calls `callback(const Future&)` once done, on one of the context's threads. Only after the context has
  /// closed, when it has no threads, does the caller run it.
  template <typename Body>
  void on_done(Body callback) const {
    state_->on_done([self = *this, callback = std::move(callback)]() mutable { callback(self); });
  }

 private:
  friend class detail::Promise<T>;
  friend struct detail::FutureAccess;
  explicit Future(std::shared_ptr<detail::ValueState<T>> state) noexcept : state_(std::move(state)) {
    if constexpr (!std::is_void_v<T>) {
      if (state_) state_->handles.fetch_add(1, std::memory_order_relaxed);
    }
  }

  [[noreturn]] static void refuse_taken() {
    throw InvalidArgument("the future's value has been taken already, by take() or by get() on a temporary");
  }

  std::shared_ptr<detail::ValueState<T>> state_;
};

/// An operation that borrows buffers. Result and release are separate: a time-out or a lost peer gives the
/// result on time, while a copy may still be under way.
template <typename T>
struct Operation {
  Future<T> result;
  /// Succeeds once nothing can touch the buffers any more and their owners are dropped. Until then, do not
  /// write to a buffer being sent, nor reuse one being received into. A receive that succeeded has no more
  /// writes to come.
  Future<void> released;
};

}  // namespace tensorway
