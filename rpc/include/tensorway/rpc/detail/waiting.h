#pragma once

#include <memory>

#include "tensorway/rpc/agent.h"

namespace tensorway::rpc::detail {

struct Wait;

/// Tells the agent, until its end, what this thread or its `CallScope` waits for. The status shows that, and
/// the agent finds deadlocks by it. Any thread may drop it.
class Waiting {
 public:
  enum class How : std::uint8_t {
    /// This thread is blocked.
    kBlocking,
    /// No thread is blocked, but the call cannot end before the wait does.
    kSuspended,
    /// As `kSuspended`, but in a task that the call may not depend on.
    kInSubtask,
    /// This thread is blocked until an actor's queue has room, so it waits for the calls in that queue.
    kForRoom,
  };

  Waiting() = default;
  /// For the response to `call`, or its next item. With `kForRoom`, for `room` in the queue that ends with
  /// `call`.
  Waiting(const Agent& agent, MessageId call, How how = How::kBlocking, Future<void> room = {});
  /// For a value of this worker's to be made.
  explicit Waiting(const Reference& value, How how = How::kBlocking);
  Waiting(Waiting&& other) noexcept = default;
  Waiting& operator=(Waiting&& other) = delete;
  ~Waiting();

 private:
  std::shared_ptr<AgentCore> agent_;
  /// Null if the wait concerns nobody.
  std::shared_ptr<Wait> wait_;
};

}  // namespace tensorway::rpc::detail
