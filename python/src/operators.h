#pragma once

#include <optional>

#include "interpreter.h"
#include "tensorway/torch/detail/operators.h"

// Python calls that can run as operators in C++. All under the GIL.

namespace tensorway::python {

/// How the Python function that stands for an operator presents the results.
struct ResultStyle {
  bool lists_as_tuples = false;
  /// The class, from `torch.return_types`, for several results. Those classes are never freed.
  py::handle named_tuple{};
  std::size_t max_nesting = 0;

  [[nodiscard]] bool changes_result() const { return lists_as_tuples || named_tuple; }
};

struct OperatorRequest {
  /// Empty if only Python can make this call.
  std::optional<rpc::detail::UnencodedMessage> unencoded{};
  ResultStyle style{};
  /// The arguments are of the kinds that operators take, but fit no overload.
  bool mismatch = false;
};

/// `target` is an `_operators.Operator`, and `kwargs` a dict or null.
OperatorRequest operator_request(const py::tuple& target, const py::tuple& args, py::handle kwargs,
                                 std::size_t max_nesting);

/// What the local call would have returned or raised.
py::object operator_result(rpc::detail::DecodedMessage response, ResultStyle style);

/// Takes subclasses of tensors too. False if an argument cannot be sent. `kwargs` is a dict or None.
bool add_arguments(rpc::detail::NamedCall& call, const py::tuple& args, py::handle kwargs);

py::object argument_to_python(const rpc::Argument& argument);

}  // namespace tensorway::python
