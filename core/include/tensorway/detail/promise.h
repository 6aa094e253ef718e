#pragma once

#include <utility>

#include "tensorway/backend/engine.h"

namespace tensorway::detail {

/// For layers that join our futures to another framework's.
struct FutureAccess {
  template <typename T>
  static Engine& engine_of(const Future<T>& future) {
    return *future.state_->engine;
  }

  template <typename T>
  static bool same(const Future<T>& one, const Future<T>& other) {
    return one.state_ == other.state_;
  }

  /// Like `Future::on_done`, but never held up by users' callbacks, which may be waiting for this very one.
  template <typename T, typename Body>
  static void continue_with(const Future<T>& future, Body callback) {
    future.state_->on_done([future, callback = std::move(callback)]() mutable { callback(future); },
                           FutureState::Run::kAsContinuation);
  }

  /// Runs `callback` on whichever thread ends the future, a user's too, so that none has to be woken. For
  /// short work that runs no code of the user's.
  template <typename T, typename Body>
  static void on_unlock(const Future<T>& future, Body callback) {
    future.state_->on_done([future, callback = std::move(callback)]() mutable { callback(future); },
                           FutureState::Run::kOnUnlock);
  }
};

/// The writing end of a `Future`. Owned by the progress lock. The first result wins and later ones are
/// ignored.
template <typename T>
class Promise {
 public:
  Promise() = default;
  explicit Promise(Engine& engine) : state_(make_pooled<ValueState<T>>(engine.shared_from_this())) {}
  Promise(Promise&&) noexcept = default;
  Promise& operator=(Promise&&) noexcept = default;

  /// Only while `pending()`.
  [[nodiscard]] Future<T> future() const { return Future<T>(state_); }
  [[nodiscard]] bool pending() const { return state_ != nullptr; }

  /// A value that comes too late is left with the caller, who must not drop it under the lock.
  template <typename... Value>
  void succeed(Value&&... value) {
    if (!state_) return;
    state_->value.emplace(std::forward<Value>(value)...);
    finish(std::nullopt);
  }

  void fail(const Error& error) {
    if (state_) finish(error);
  }

  void settle(const Failure& failure) { failure ? fail(*failure) : succeed(); }

  static Future<T> failed(Engine& engine, const Error& error) {
    Promise promise(engine);
    Future<T> future = promise.future();
    promise.fail(error);
    return future;
  }

 private:
  void finish(Failure failure) {
    state_->finish(std::move(failure));
    // This may be the last reference, and the value may have deleters.
    Engine& engine = *state_->engine;
    engine.dispose(std::move(state_));
  }

  std::shared_ptr<ValueState<T>> state_;
};

}  // namespace tensorway::detail
