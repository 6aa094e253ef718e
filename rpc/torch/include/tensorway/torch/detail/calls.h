#pragma once

#include <c10/util/FunctionRef.h>

#include "tensorway/torch/detail/parcel.h"
#include "tensorway/torch/worker.h"

// The calling side, for both front ends. A call is wrapped for the autograd context and the profiler of the
// thread that makes it.

namespace tensorway::rpc::detail {

/// What a profile calls it. Asked only under a profiler.
using Label = c10::function_ref<std::string()>;

PendingCall call(Agent& agent, WorkerId to, Parcel request, const SendOptions& options, Label label,
                 Delivery delivery = {});

/// For a caller that blocks. If `check` throws, it has its tensors and targets back first.
void wait_or_reclaim(Agent& agent, const PendingCall& call, InterruptCheck check);

/// For a `SCRIPT_CALL` or `PYTHON_CALL` whose result is to stay on the callee.
RRef remote(Agent& agent, WorkerId to, Parcel request, const SendOptions& options, Label label);

/// Tensors that were sent in an autograd context get their receive nodes. Throws `InvalidMessage`.
Opened open_response(const Message& response);

/// Whether a result is the function's error. Decodes nothing.
bool response_failed(const Message& response);

class Reply;

/// What a function has returned or raised, as the value of an `RRef`.
class Outcome : public Value {
 public:
  /// A `SCRIPT_RET`, or if the reader is Python perhaps a `PYTHON_RET`.
  [[nodiscard]] virtual Parcel encode(bool for_python, std::size_t max_nesting) const = 0;
  /// The answer to a fetch, with the value as it is now.
  [[nodiscard]] virtual Message seal(const Reply& reply, bool for_python) const;
  /// Throws what the function raised, or an `Error` if the value is no `IValue`.
  [[nodiscard]] virtual c10::IValue to_ivalue() const = 0;

  /// From the streams that made it.
  Streams::Handover handover;
};

/// With this thread's current streams as those that made it.
std::shared_ptr<Outcome> rref_value_of(const Agent& agent, c10::IValue value);

struct RRefAccess {
  static RRef make(Reference reference, Future<Message> creation = {}) {
    return {std::move(reference), std::move(creation)};
  }
  static const Reference& reference(const RRef& rref) { return rref.reference_; }
  static bool creating(const RRef& rref) { return rref.creation_.valid() && !rref.creation_.done(); }

  /// Throws why the value cannot be had, if that is known here.
  static void check(const RRef& rref);
  /// Checks first.
  static PendingCall fetch(const RRef& rref, bool for_python, const SendOptions& options,
                           const c10::IValue& out = {});
  /// The same, and waits for the response. Throws if there is none.
  static Future<Message> fetch_now(const RRef& rref, bool for_python, const SendOptions& options,
                                   InterruptCheck check, const c10::IValue& out);
  /// Only for the owner. Waits for it, and makes it ready for this thread's current streams.
  static std::shared_ptr<Outcome> outcome(const RRef& rref, Timeout timeout, InterruptCheck check);
};

}  // namespace tensorway::rpc::detail
