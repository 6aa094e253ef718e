#pragma once

#include <ATen/core/function.h>
#include <ATen/core/ivalue.h>

#include <functional>
#include <string>
#include <variant>
#include <vector>

#include "tensorway/rpc/agent.h"

namespace tensorway::rpc {

namespace detail {
class Server;
struct NamedCall;
struct RRefAccess;
}  // namespace detail

/// One argument of a call, as in `{x, 2, {at::kDouble, "dtype"}}`.
struct Argument {
  /// None, a tensor, bool, number, string, device or `RRef`, or a list, tuple or dict of those. The
  /// enumerations stand apart because an `IValue` cannot tell them from integers, while the choice of
  /// overload depends on it.
  using Value = std::variant<c10::IValue, c10::ScalarType, c10::Layout, c10::MemoryFormat>;

  Argument() = default;
  template <typename T>
  Argument(T given, std::string name = {}) requires std::constructible_from<Value, T>
      : value(std::move(given)), keyword(std::move(name)) {}

  Value value;
  /// Empty for a positional argument.
  std::string keyword;
};

/// A `Reference` to a function's result, or to any `IValue`. Any thread may use it.
class RRef {
 public:
  /// Throws `InvalidArgument` unless `value` was made from an `RRef`.
  explicit RRef(const c10::IValue& value);
  operator c10::IValue() const;

  [[nodiscard]] const WorkerInfo& owner() const { return reference_.owner(); }
  [[nodiscard]] bool is_owner() const { return reference_.is_owner(); }
  [[nodiscard]] bool confirmed_by_owner() const { return reference_.confirmed(); }

  /// Waits for the value, and gives a copy, or on the owner the value itself. Throws as `ValueFuture::get`.
  /// `out` is as for `Worker::rpc_async`.
  c10::IValue to_here(Timeout timeout = {},
                      const c10::IValue& out = {}) const;  // NOLINT(modernize-use-nodiscard)
  /// The same, but an `InvalidArgument` anywhere but on the owner.
  [[nodiscard]] c10::IValue local_value() const;

 private:
  friend struct detail::RRefAccess;
  RRef(Reference reference, Future<Message> creation)
      : reference_(std::move(reference)), creation_(std::move(creation)) {}

  Reference reference_;
  /// Only where `remote` was called.
  Future<Message> creation_;
};

/// For an argument or a result whose tensors nobody writes before the call is done. They are sent from where
/// they lie, and the receiver gets the plain value. Use what this gives for that one call only.
c10::IValue borrowed(const c10::IValue& value);

/// The result of a call. Copies share it, and any thread may use them.
class ValueFuture {
 public:
  [[nodiscard]] bool done() const { return call_.result.done(); }
  [[nodiscard]] bool wait_for(Clock::duration timeout) const { return call_.result.wait_for(timeout); }

  /// Waits, and gives the value: None or a tuple where an operator has no result or several. Throws an
  /// `Error`, or the function's own as the subclass of `c10::Error` that it was. Tensors on a device are
  /// ready for this thread's current streams.
  [[nodiscard]] c10::IValue get() const;

  /// As `Agent::cancel`.
  Future<bool> cancel() const { return agent_->cancel(call_); }  // NOLINT(modernize-use-nodiscard)

  /// As `Future::on_done`.
  void on_done(std::function<void(const ValueFuture&)> callback) const;

 private:
  friend class Worker;
  ValueFuture(PendingCall call, std::shared_ptr<Agent> agent)
      : call_(std::move(call)), agent_(std::move(agent)) {}

  PendingCall call_;
  std::shared_ptr<Agent> agent_;
};

/// Calls functions on `IValue`s by name, and serves such calls, from C++ and Python workers alike. Any thread
/// may use it. Construct it before the agent starts; the agent serves until it shuts down.
///
/// A name is looked up among the callee's defined functions, and then among its operators: "aten::add" runs
/// the first overload that takes the arguments, "aten::add.Tensor" names one, and "aten::relu.default" the
/// one without a name. A Python worker also knows its TorchScript functions, and "module.function".
///
/// Operators and TorchScript functions get the value of an `RRef`; other functions get the `RRef`.
class Worker {
 public:
  using Function = std::function<c10::IValue(std::vector<c10::IValue> arguments)>;

  /// `timeout` is for the calls that serving takes: fetching an operator's arguments, and passing gradients
  /// on.
  explicit Worker(Agent& agent, Timeout timeout = std::chrono::seconds(60));

  /// These throw `InvalidArgument` if the name is taken. Functions run on the agent's threads, several at
  /// once.
  void define(const std::string& name, Function function);
  /// Each function of a `torch::jit::CompilationUnit`, under its qualified name.
  template <typename Unit>
  void define_script(const std::shared_ptr<Unit>& unit) {
    for (::torch::jit::Function* function : unit->get_functions()) define_one_script({unit, function});
  }

  /// These throw as `Agent::call` does, and `InvalidArgument` for an argument that cannot be sent.
  /// Arguments and results are sent as they were at the call or return, unless they are `borrowed`.
  ///
  /// `out` is a tensor, or lists, tuples and dicts with some. The result's tensors at the same places land in
  /// those, as `Delivery::targets` describes. One of another shape or type fails the call before anything is
  /// written.
  ValueFuture rpc_async(WorkerId to, std::string name, std::vector<Argument> arguments = {},
                        Timeout timeout = {}, c10::IValue out = {});
  c10::IValue rpc_sync(WorkerId to, std::string name, std::vector<Argument> arguments = {},
                       Timeout timeout = {}, c10::IValue out = {});
  /// The result stays on the callee.
  RRef remote(WorkerId to, std::string name, std::vector<Argument> arguments = {}, Timeout timeout = {});

  RRef own(c10::IValue value);

 private:
  ValueFuture start(WorkerId to, const detail::NamedCall& call, Timeout timeout, c10::IValue out,
                    bool blocks);
  void define_one_script(std::shared_ptr<::torch::jit::Function> function);

  std::shared_ptr<detail::Server> server_;
};

}  // namespace tensorway::rpc
