#pragma once

#include <ATen/core/function_schema.h>

#include <optional>

#include "tensorway/torch/detail/message_forms.h"
#include "tensorway/torch/worker.h"

// The contents of `SCRIPT_CALL` and `SCRIPT_RET`. `max_nesting` bounds the containers within containers.

namespace tensorway::rpc::detail {

struct NamedCall {
  std::string name;
  std::vector<Argument> arguments{};
};

/// The items of a list or a tuple.
inline c10::ArrayRef<c10::IValue> items_of(const c10::IValue& sequence) {
  return sequence.isList() ? sequence.toListRef() : sequence.toTupleRef().elements().asArrayRef();
}

/// The overloads that take the call's arguments, or nothing if this process does not know the operator. The
/// schemas last as long as the operator stays registered.
std::optional<std::vector<const c10::FunctionSchema*>> matching_overloads(const NamedCall& call);

/// These throw `InvalidArgument` for a value that cannot be sent, and `InvalidMessage` for one that is nested
/// too deeply.
UnencodedMessage write_call(const NamedCall& call, std::size_t max_nesting);
UnencodedMessage write_result(const c10::IValue& result, std::size_t max_nesting);
UnencodedMessage write_error(const c10::Error& error);

/// These throw `InvalidMessage`.
NamedCall read_call(DecodedMessage request, std::size_t max_nesting);
/// Throws the function's error as the subclass of `c10::Error` that it was.
c10::IValue read_result(DecodedMessage response, std::size_t max_nesting);

/// Through torch's dispatcher. Gives None or a tuple unless the operator has one result. Throws
/// `InvalidArgument` if no overload takes the arguments.
c10::IValue run_operator(const NamedCall& call);
c10::IValue run_script(::torch::jit::Function& function, const NamedCall& call);

}  // namespace tensorway::rpc::detail
