#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tensorway/rpc/agent.h"

namespace tensorway::rpc {

namespace detail {
class EventLog;
}

/// A span of time on one worker.
struct ProfiledEvent {
  enum class Kind : std::uint8_t {
    kCall,      ///< On the caller, from request to response.
    kServe,     ///< On the callee, a spell of one thread's work for the call.
    kOperator,  ///< An operator, an autograd node or a TorchScript function.
    kRange,     ///< A `record_function`.
  };

  Kind kind = Kind::kCall;
  std::string name{};
  std::string worker{};
  WorkerId worker_id = 0;
  /// Shared by a call and what its callee ran for it.
  std::uint64_t call = 0;
  /// Torch's number for the callee's thread, and 0 for a call.
  std::uint64_t thread = 0;
  /// In what `CallRecorder::stop` returns, since the epoch of this host's system clock.
  std::chrono::nanoseconds start{};
  std::chrono::nanoseconds end{};
  /// If false, `end` is when the recording stopped.
  bool finished = false;
  /// For a call: how many of its events were dropped for being over the limit.
  std::uint64_t dropped = 0;
  /// One for each input; empty for what is no tensor.
  std::vector<std::vector<std::int64_t>> shapes{};
};

/// Records calls, and what they run on other workers, beside a torch profiler. Owned by one thread.
///
/// It covers the threads that the constructing thread's profiler does, and all threads if that has none.
class CallRecorder {
 public:
  explicit CallRecorder(bool shapes);
  CallRecorder(const CallRecorder&) = delete;
  CallRecorder& operator=(const CallRecorder&) = delete;
  ~CallRecorder();

  /// Calls that are still under way have their span so far, and nothing from the callee.
  std::vector<ProfiledEvent> stop();

 private:
  std::shared_ptr<detail::EventLog> log_;
};

}  // namespace tensorway::rpc
