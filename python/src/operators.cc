#include "operators.h"

#include <torch/csrc/Dtype.h>
#include <torch/csrc/DynamicTypes.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/utils/tensor_memoryformats.h>

#include <algorithm>

#include "values.h"

namespace tensorway::python {
namespace {

using c10::IValue;

std::optional<rpc::Argument::Value> to_value(PyObject* object, bool exact) {
  if (std::optional<IValue> item = to_ivalue(object, exact)) return std::move(*item);
  if (THPDtype_Check(object)) return reinterpret_cast<THPDtype*>(object)->scalar_type;
  if (THPLayout_Check(object)) return reinterpret_cast<THPLayout*>(object)->layout;
  if (THPMemoryFormat_Check(object)) return reinterpret_cast<THPMemoryFormat*>(object)->memory_format;
  return std::nullopt;
}

bool add_argument(rpc::detail::NamedCall& call, py::handle object, std::string keyword, bool exact = true) {
  auto value = to_value(object.ptr(), exact);
  if (value) call.arguments.emplace_back(std::move(*value), std::move(keyword));
  return value.has_value();
}

/// Whether `to_python` gives a result of this type as the local call would. A dtype, say, comes as an
/// integer.
bool converts_exactly(const c10::Argument& result) {
  const c10::Type* type = result.real_type().get();
  while (type->kind() == c10::TypeKind::ListType || type->kind() == c10::TypeKind::OptionalType) {
    type = type->containedType(0).get();
  }
  using Kind = c10::TypeKind;
  constexpr std::array kPlain{Kind::TensorType, Kind::BoolType,  Kind::IntType,
                              Kind::SymIntType, Kind::FloatType, Kind::NumberType};
  return std::ranges::count(kPlain, type->kind()) != 0;
}

/// Whether the torch function may do more than its operator: it returns its first argument where the operator
/// returns nothing, and reads `None` as "the default" where the operator has another one.
bool binding_differs(const c10::FunctionSchema& schema, const rpc::detail::NamedCall& call) {
  for (std::size_t position = 0; position < call.arguments.size(); ++position) {
    const rpc::Argument& argument = call.arguments[position];
    const auto* value = std::get_if<IValue>(&argument.value);
    if (value == nullptr || !value->isNone()) continue;
    const std::size_t index =
        argument.keyword.empty() ? position : *schema.argumentIndexWithName(argument.keyword);
    const std::optional<IValue>& fallback = schema.arguments()[index].default_value();
    if (fallback && !fallback->isNone()) return true;
  }
  return schema.returns().empty();
}

bool is_list(const c10::Argument& result) { return result.type()->kind() == c10::TypeKind::ListType; }

}  // namespace

OperatorRequest operator_request(const py::tuple& target, const py::tuple& args, py::handle kwargs,
                                 std::size_t max_nesting) {
  const bool is_torch_function = target[1].cast<bool>();
  rpc::detail::NamedCall call{.name = target[0].cast<std::string>()};
  call.arguments.reserve(args.size());
  for (const py::handle argument : args) {
    if (!add_argument(call, argument, {})) return {};
  }
  if (kwargs) {
    for (const auto [key, argument] : py::reinterpret_borrow<py::dict>(kwargs)) {
      std::string keyword = py::str(key);
      // The `out` overloads that the dispatcher has are not those that the function accepts.
      if (is_torch_function && keyword == "out") return {};
      if (is_torch_function && keyword == "input") keyword = "self";
      if (keyword.empty() || !add_argument(call, argument, std::move(keyword))) return {};
    }
  }

  OperatorRequest request{.style = {.max_nesting = max_nesting}};
  // The callee may have an operator that is unknown here.
  if (const auto overloads = rpc::detail::matching_overloads(call)) {
    if (overloads->empty()) return {.mismatch = true};
    // Where several fit, the local call has an order of preference that only Python knows.
    const std::vector<c10::Argument>& results = overloads->front()->returns();
    if (overloads->size() > 1 || !std::ranges::all_of(results, converts_exactly)) return {};
    if (is_torch_function && binding_differs(*overloads->front(), call)) return {};
    request.style.lists_as_tuples = is_torch_function && std::ranges::any_of(results, is_list);
    if (results.size() > 1 && !results.front().name().empty() && !target[2].is_none()) {
      request.style.named_tuple = target[2].ptr();
    }
  }
  request.unencoded = rpc::detail::write_call(call, max_nesting);
  return request;
}

py::object operator_result(rpc::detail::DecodedMessage response, ResultStyle style) {
  const py::object result =
      to_python(rpc::detail::read_result(std::move(response), style.max_nesting), style.lists_as_tuples);
  return style.named_tuple ? style.named_tuple(result) : result;
}

bool add_arguments(rpc::detail::NamedCall& call, const py::tuple& args, py::handle kwargs) {
  call.arguments.reserve(args.size() + 2);
  for (const py::handle argument : args) {
    if (!add_argument(call, argument, {}, /*exact=*/false)) return false;
  }
  if (kwargs.is_none()) return true;
  for (const auto [key, argument] : py::reinterpret_borrow<py::dict>(kwargs)) {
    if (!add_argument(call, argument, py::str(key), /*exact=*/false)) return false;
  }
  return true;
}

py::object argument_to_python(const rpc::Argument& argument) {
  const auto borrow = [](auto* object) {
    return py::reinterpret_borrow<py::object>(reinterpret_cast<PyObject*>(object));
  };
  if (const auto* dtype = std::get_if<c10::ScalarType>(&argument.value))
    return borrow(torch::getTHPDtype(*dtype));
  if (const auto* layout = std::get_if<c10::Layout>(&argument.value))
    return borrow(torch::getTHPLayout(*layout));
  if (const auto* format = std::get_if<c10::MemoryFormat>(&argument.value))
    return borrow(torch::utils::getTHPMemoryFormat(*format));
  return to_python(std::get<IValue>(argument.value));
}

}  // namespace tensorway::python
