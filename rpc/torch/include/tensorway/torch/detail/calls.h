#pragma once

#include <c10/util/FunctionRef.h>

#include "tensorway/torch/detail/message_forms.h"
#include "tensorway/torch/worker.h"

// The calling side, for the Python and C++ front ends. A call is wrapped for the autograd context and the
// profiler of the thread that makes it.

namespace tensorway::rpc::detail {

/// Gives a call's name in a profile. It is called only under a profiler.
using Label = c10::function_ref<std::string()>;

/// Snapshots and encodes the tensors, adds the wrappers for `out=`, autograd and profiling, and sends the
/// request by `Agent::call`.
PendingCall call(Agent& agent, WorkerId to, UnencodedMessage request, const SendOptions& options, Label label,
                 Delivery delivery = {});

/// Waits for the result. If `check` throws, first waits until the call no longer uses the caller's tensors
/// and targets.
void wait_or_reclaim(Agent& agent, const PendingCall& call, InterruptCheck check);

/// For a `SCRIPT_CALL` or `PYTHON_CALL` whose result is to stay on the callee. With the role `kConstructor`
/// that result is an actor.
RRef remote(Agent& agent, WorkerId to, UnencodedMessage request, const SendOptions& options, Label label,
            CallDetails details);

/// The details of a call to the value of `target`: those of a method if that is an actor.
CallDetails details_of_call_to(const Reference& target, std::string_view function);

/// Removes a response's wrappers and decodes its tensors. Those that were sent in an autograd context get
/// their receive nodes. Throws `InvalidMessage`.
DecodedMessage decode_response(const Message& response);

/// Whether a response holds the function's error instead of its result. Decodes no tensor.
bool response_failed(const Message& response);

class Reply;

/// What a function has returned or raised, as the value of an `RRef`.
class RRefValue : public Value {
 public:
  /// A `SCRIPT_RET`, or if the reader is Python perhaps a `PYTHON_RET`.
  [[nodiscard]] virtual UnencodedMessage encode(bool for_python, std::size_t max_nesting) const = 0;
  /// The answer to a fetch, with the value as it is now.
  [[nodiscard]] virtual Message make_response(const Reply& reply, bool for_python) const;
  /// Throws what the function raised, or an `Error` if the value is no `IValue`.
  [[nodiscard]] virtual c10::IValue to_ivalue() const = 0;

  /// Orders a reader's streams after those that made the value.
  Streams::Handover handover;
};

/// Wraps a value that was made on this thread's current streams.
std::shared_ptr<RRefValue> rref_value_of(const Agent& agent, c10::IValue value);

struct RRefAccess {
  static RRef make(Reference reference, Future<Message> creation = {}) {
    return {std::move(reference), std::move(creation)};
  }
  static const Reference& reference(const RRef& rref) { return rref.reference_; }
  static bool creating(const RRef& rref) { return rref.creation_.valid() && !rref.creation_.done(); }

  /// Throws if this worker already knows that the value cannot be had.
  static void check(const RRef& rref);
  /// Calls `check`, and asks the owner for the value.
  static PendingCall fetch(const RRef& rref, bool for_python, const SendOptions& options,
                           const c10::IValue& out = {});
  /// The same, and waits for the response. Throws if there is none.
  static Future<Message> fetch_now(const RRef& rref, bool for_python, const SendOptions& options,
                                   InterruptCheck check, const c10::IValue& out);
  /// Only on the owner. Waits for the value, and makes it ready for this thread's current streams.
  static std::shared_ptr<RRefValue> outcome(const RRef& rref, Timeout timeout, InterruptCheck check);
};

}  // namespace tensorway::rpc::detail
