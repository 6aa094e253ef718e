#pragma once

#include <ATen/core/function_schema.h>
#include <ATen/core/ivalue.h>

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "tensorway/rpc/agent.h"

namespace tensorway::rpc {

/// The default of `max_nesting`, which bounds the lists within lists that the functions below write and read.
inline constexpr std::size_t kMaxNesting = 64;

struct Argument {
  /// None, a tensor, bool, number, string, device, or a list of those. The enumerations stand apart because
  /// an `IValue` cannot tell them from integers, while the choice of overload depends on it.
  std::variant<c10::IValue, c10::ScalarType, c10::Layout, c10::MemoryFormat> value;
  /// Empty for a positional argument.
  std::string keyword{};
};

struct OperatorCall {
  /// "aten::add" runs the first overload that takes the arguments. "aten::add.Tensor" names one, and
  /// "aten::relu.default" the one without a name.
  std::string name;
  std::vector<Argument> arguments{};
};

/// The overloads that take the call's arguments, or nothing if this process does not know the operator. The
/// schemas last as long as the operator stays registered.
std::optional<std::vector<const c10::FunctionSchema*>> matching_overloads(const OperatorCall& call);

/// A `SCRIPT_CALL`. Throws `InvalidArgument` for an argument that cannot be sent, and `InvalidMessage` for
/// one that is nested too deeply.
Message operator_request(const OperatorCall& call, std::size_t max_nesting = kMaxNesting);

/// Runs a `SCRIPT_CALL` through torch's dispatcher and gives its `SCRIPT_RET`, which carries the results or
/// the operator's error. Throws `InvalidMessage`, or `InvalidArgument` if no overload takes the arguments.
Message run_operator(const Message& request, std::size_t max_nesting = kMaxNesting);

/// Makes `run_operator` the agent's handler of `SCRIPT_CALL`, with the agent's `max_nesting`.
void serve_operators(Agent& agent);

/// Whether a `SCRIPT_RET` carries an error.
bool operator_failed(const Message& response);

/// The results in a `SCRIPT_RET`. Throws the operator's error as the subclass of `c10::Error` that it was.
std::vector<c10::IValue> operator_results(const Message& response, std::size_t max_nesting = kMaxNesting);

}  // namespace tensorway::rpc
