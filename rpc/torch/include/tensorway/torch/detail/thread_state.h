#pragma once

#include <ATen/Parallel.h>
#include <ATen/ThreadLocalState.h>

#include <cfenv>

namespace tensorway::rpc::detail {

/// Wraps the user's code on one of the agent's threads. The code gets the process's current number of
/// intra-op threads. Afterwards the thread's grad mode, autocast, dispatch modes and floating-point mode are
/// restored.
class FreshThreadState {
 public:
  FreshThreadState() {
    // OpenMP and MKL keep that number for each thread, and torch passes it on only once.
    at::init_num_threads();
    fegetmode(&floating_point_);
  }
  FreshThreadState(const FreshThreadState&) = delete;
  FreshThreadState& operator=(const FreshThreadState&) = delete;
  ~FreshThreadState() {
    at::ThreadLocalState::setThreadLocalState(torch_);
    fesetmode(&floating_point_);
  }

 private:
  at::ThreadLocalState torch_;
  femode_t floating_point_{};
};

}  // namespace tensorway::rpc::detail
