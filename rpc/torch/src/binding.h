#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <vector>

#include "tensorway/torch/operators.h"

namespace tensorway::rpc::detail {

struct BoundCall {
  c10::OperatorHandle op;
  /// Every argument of the schema, in order.
  std::vector<c10::IValue> stack;
};

/// Picks the first overload that takes the arguments. Throws `InvalidArgument`, listing the overloads.
BoundCall bind(const OperatorCall& call);

}  // namespace tensorway::rpc::detail
