#pragma once

#include <utility>

#include "tensorway/detail/promise.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::rpc::detail {

/// The writing end of a `Future`, for the layers above the agent. It takes the progress lock itself, so any
/// thread may use it. The first result wins. A thread that waits for the future polls the agent's pipes.
template <typename T>
class LockingPromise {
 public:
  explicit LockingPromise(const Agent& agent) : LockingPromise(agent.engine()) {}
  /// For the agent that `sibling` came from.
  template <typename Other>
  explicit LockingPromise(const Future<Other>& sibling) : LockingPromise(Access::engine_of(sibling)) {}

  [[nodiscard]] const Future<T>& future() const { return future_; }

  template <typename... Value>
  void succeed(Value&&... value) {
    const Engine::Lock lock(Access::engine_of(future_));
    promise_.succeed(std::forward<Value>(value)...);
  }

  void fail(const Error& error) {
    const Engine::Lock lock(Access::engine_of(future_));
    promise_.fail(error);
  }

 private:
  using Access = tensorway::detail::FutureAccess;

  explicit LockingPromise(Engine& engine) : promise_(engine), future_(promise_.future()) {}

  tensorway::detail::Promise<T> promise_;
  Future<T> future_;
};

}  // namespace tensorway::rpc::detail
