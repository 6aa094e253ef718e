#pragma once

#include "tensorway/detail/promise.h"
#include "tensorway/rpc/detail/resumable_call.h"
#include "tensorway/torch/detail/autograd.h"
#include "tensorway/torch/detail/calls.h"

namespace tensorway::rpc::detail {

class CalleeProfile;
class InPlaceRequest;

/// The autograd context and the profile that a function runs in, for work that goes on on another thread.
struct CallContext {
  /// Makes both current on this thread, until its end.
  class Scope {
   public:
    explicit Scope(const CallContext& call_context);
    ~Scope();

   private:
    struct Profiling;
    AutogradScope autograd_;
    std::unique_ptr<Profiling> profiling_;
  };

  static CallContext current();

  AutogradContextPtr context;
  std::shared_ptr<CalleeProfile> profile;
};

/// Answers one call, once, from any thread. It gives the response the same wrappers as the request had.
/// Dropping it unused fails the call, and the `RRef` that the call was to create.
class Reply {
 public:
  /// Whether the call is a `remote`, whose result stays here as the value of an `RRef`.
  [[nodiscard]] bool creates_rref() const { return target_.has_value(); }
  /// Whether the caller gave `out=`.
  [[nodiscard]] bool in_place() const { return in_place_ != nullptr; }
  [[nodiscard]] const CallContext& call_context() const { return call_context_; }

  [[nodiscard]] const Agent& agent() const { return *agent_; }
  /// These three only before the answer.
  [[nodiscard]] const Responder& responder() const { return *responder_; }
  [[nodiscard]] bool streams() const { return details_of(*responder_).streams; }
  [[nodiscard]] CallDetails::Role role() const { return details_of(*responder_).role; }

  /// Encodes a result as the response, with a snapshot of the tensors that others could write. For an
  /// `EXCEPTION`, only the payload is used. Throws `InvalidArgument` if a tensor cannot be sent.
  [[nodiscard]] Message make_response(UnencodedMessage result) const;

  // Call one of these three: with an encoded response, with the value of a `remote`, or with an error.
  void send(Message response);
  void set_rref_value(std::shared_ptr<RRefValue> outcome);
  /// Does nothing after an answer.
  void fail(const std::string& reason, ErrorKind kind = ErrorKind::kRemote);

  /// Moves this reply into a task that calls `work` as a handler, once `future` is done. No thread waits
  /// meanwhile.
  template <typename T>
  void resume(const Future<T>& future, std::function<void(Reply&)> work) {
    tensorway::detail::FutureAccess::on_unlock(
        future, [reply = std::move(*this), work = std::move(work)](const Future<T>& /*done*/) mutable {
          reply.post(std::move(work));
        });
  }
  /// The same for a value of this worker's, so that the agent knows what the call waits for.
  void resume_when_created(const Reference& value, std::function<void(Reply&)> work);

 private:
  friend class Server;
  Reply(std::shared_ptr<const Agent> agent, Responder responder)
      : agent_(std::move(agent)), responder_(std::make_unique<Responder>(std::move(responder))) {}

  /// Runs `work` in the call's context. Whatever it throws fails the call. It may move from this.
  void run_or_fail(c10::function_ref<void()> work);
  void post(std::function<void(Reply&)> work);

  std::shared_ptr<const Agent> agent_;
  /// Null once used.
  std::unique_ptr<Responder> responder_;
  MessageType response_type_ = MessageType::EXCEPTION;
  /// For a `remote`: the reference that gets the result.
  std::optional<Reference> target_;
  CallContext call_context_;
  std::shared_ptr<const InPlaceRequest> in_place_;
  /// Whether the caller had gradients enabled.
  bool grad_enabled_ = false;
};

}  // namespace tensorway::rpc::detail
