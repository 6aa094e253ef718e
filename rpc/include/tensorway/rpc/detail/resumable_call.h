#pragma once

#include <memory>
#include <optional>

#include "tensorway/rpc/agent.h"

// For the front ends that serve generators and coroutines.

namespace tensorway::rpc::detail {

/// What the caller has said about the request. Only `role` and `streams` are set.
CallDetails details_of(const Responder& responder);

/// A call that goes on in steps after its handler has returned. Its responder still gives the answer. One
/// thread at a time may use it.
///
/// The caller can *abandon* such a call while it runs: by a cancellation, a time-out or its own end. The
/// agent has then answered already, and ignores the responder.
class ResumableCall {
 public:
  /// Where the steps run.
  enum class On : std::uint8_t { kHandlerThreads, kEventLoop };

  /// Call this in the handler. If the call is an actor's method, it keeps the actor's turn until `end_turn`.
  ResumableCall(const Responder& responder, On on);
  ResumableCall(const ResumableCall&) = delete;
  ResumableCall& operator=(const ResumableCall&) = delete;
  /// Ends the turn.
  ~ResumableCall();

  [[nodiscard]] bool abandoned() const;
  /// Runs `action` on one of the agent's threads if the call is abandoned before its answer, or has been.
  void on_abandoned(Callback<void()> action);

  /// Gives no future if the call has its actor's turn now, or has no actor. Else one that succeeds once it
  /// has.
  [[nodiscard]] Future<void> take_turn();
  void end_turn();

  /// Sends one item of a call that streams. Gives no future if the next may follow at once. Else one that
  /// succeeds once the reader has made room, or the call is abandoned.
  [[nodiscard]] Future<void> send_item(Message item);

 private:
  friend class CallScope;
  const std::shared_ptr<IncomingRequest> request_;
};

/// Until its end, this thread's calls and waits count as those of one incoming call. Handlers run in one.
class CallScope {
 public:
  explicit CallScope(std::shared_ptr<IncomingRequest> request);
  explicit CallScope(const Responder& responder);
  CallScope(const CallScope&) = delete;
  CallScope& operator=(const CallScope&) = delete;
  ~CallScope();

  /// The request of this thread's innermost scope, if that is one of `agent`'s. Else null.
  static const std::shared_ptr<IncomingRequest>& current(const AgentCore& agent);

  /// One step of a resumable call. It also makes those device streams current that the last step left.
  class Step;

 private:
  const std::shared_ptr<IncomingRequest> request_;
  const CallScope* const outer_;
};

class CallScope::Step {
 public:
  explicit Step(const ResumableCall& call);
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;
  ~Step();

 private:
  const CallScope scope_;
  const Streams::Scope streams_;
  std::uint64_t slow_handler_ticket_ = 0;
};

}  // namespace tensorway::rpc::detail
