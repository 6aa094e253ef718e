#include <ATen/ScalarOps.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/runtime/operator.h>

#include <algorithm>
#include <map>
#include <span>
#include <string_view>

#include "tensorway/torch/detail/operators.h"

// Fits a call's arguments to the schema of an operator or a TorchScript function, and runs that.

namespace tensorway::rpc::detail {
namespace {

using c10::IValue;
using c10::TypeKind;

template <typename Enum>
std::optional<IValue> coerce_enum(const Argument& argument) {
  const auto* value = std::get_if<Enum>(&argument.value);
  return value ? std::optional<IValue>(*value) : std::nullopt;
}

std::optional<IValue> coerce(const IValue& value, const c10::Type& type, std::optional<std::int32_t> length);

// NOLINTNEXTLINE(misc-no-recursion): as deep as the schema's type
std::optional<IValue> coerce_tuple(const IValue& value, c10::ArrayRef<c10::TypePtr> types) {
  if ((!value.isList() && !value.isTuple()) || items_of(value).size() != types.size()) return std::nullopt;
  std::vector<IValue> items;
  for (const IValue& item : items_of(value)) {
    std::optional<IValue> coerced = coerce(item, *types[items.size()], std::nullopt);
    if (!coerced) return std::nullopt;
    items.push_back(std::move(*coerced));
  }
  return c10::ivalue::Tuple::create(std::move(items));
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the schema's type
std::optional<IValue> coerce_dict(const IValue& value, const c10::TypePtr& keys, const c10::TypePtr& items) {
  if (!value.isGenericDict()) return std::nullopt;
  c10::impl::GenericDict dict(keys, items);
  for (const auto& entry : value.toGenericDict()) {
    std::optional<IValue> key = coerce(entry.key(), *keys, std::nullopt);
    std::optional<IValue> item = coerce(entry.value(), *items, std::nullopt);
    if (!key || !item) return std::nullopt;
    dict.insert(std::move(*key), std::move(*item));
  }
  return dict;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as the schema's type
std::optional<IValue> coerce_list(const IValue& value, const c10::TypePtr& element,
                                  std::optional<std::int32_t> length) {
  const bool of_ints = element->kind() == TypeKind::IntType || element->kind() == TypeKind::SymIntType;
  if (of_ints && length && value.isInt()) return std::vector<std::int64_t>(*length, value.toInt());
  if (!value.isList() && !value.isTuple()) return std::nullopt;
  c10::impl::GenericList list(of_ints ? c10::TypePtr(c10::IntType::get()) : element);
  for (const IValue& item : items_of(value)) {
    std::optional<IValue> coerced = coerce(item, *element, std::nullopt);
    if (!coerced) return std::nullopt;
    list.push_back(std::move(*coerced));
  }
  return list;
}

/// Strict where overloads differ: a bool is no integer, and a number is no tensor.
// NOLINTNEXTLINE(misc-no-recursion): as deep as the schema's type
std::optional<IValue> coerce(const IValue& value, const c10::Type& type, std::optional<std::int32_t> length) {
  const auto accept_if = [&](bool fits) { return fits ? std::optional(value) : std::nullopt; };
  switch (type.kind()) {
    case TypeKind::OptionalType:
      if (value.isNone()) return value;
      return coerce(value, *type.containedType(0), length);
    case TypeKind::ListType:
      return coerce_list(value, type.containedType(0), length);
    case TypeKind::TupleType:
      return coerce_tuple(value, type.containedTypes());
    case TypeKind::DictType:
      return coerce_dict(value, type.containedType(0), type.containedType(1));
    case TypeKind::AnyType:
      return value;
    case TypeKind::TensorType:
      // Only the caller sees an `RRef`: the callee binds its value.
      return accept_if(value.isTensor() || value.isRRef());
    case TypeKind::IntType:
    case TypeKind::SymIntType:
      return accept_if(value.isInt());
    case TypeKind::FloatType:
      if (value.isInt()) return IValue(static_cast<double>(value.toInt()));
      return accept_if(value.isDouble());
    case TypeKind::NumberType:
      return accept_if(value.isScalar());
    case TypeKind::BoolType:
      return accept_if(value.isBool());
    case TypeKind::StringType:
      return accept_if(value.isString());
    case TypeKind::DeviceObjType:
      return accept_if(value.isDevice());
    default:
      return std::nullopt;
  }
}

std::optional<IValue> coerce(const Argument& argument, const c10::Argument& parameter) {
  const c10::Type* type = parameter.real_type().get();
  if (const auto* value = std::get_if<IValue>(&argument.value)) return coerce(*value, *type, parameter.N());
  if (type->kind() == TypeKind::OptionalType) type = type->containedType(0).get();
  switch (type->kind()) {
    case TypeKind::ScalarTypeType:
      return coerce_enum<c10::ScalarType>(argument);
    case TypeKind::LayoutType:
      return coerce_enum<c10::Layout>(argument);
    case TypeKind::MemoryFormatType:
      return coerce_enum<c10::MemoryFormat>(argument);
    default:
      return std::nullopt;
  }
}

/// As torch passes a Python number where a tensor is expected.
std::optional<IValue> as_wrapped_number(const Argument& argument, const c10::Argument& parameter) {
  const auto* value = std::get_if<IValue>(&argument.value);
  if (value == nullptr || !value->isScalar() ||
      !parameter.type()->isSubtypeOf(*c10::OptionalType::ofTensor()))
    return std::nullopt;
  const at::Tensor tensor = c10::scalar_to_tensor(value->toScalar());
  tensor.unsafeGetTensorImpl()->set_wrapped_number(true);
  return tensor;
}

/// Fills `stack` and returns true if the schema takes the arguments.
bool try_bind(const c10::FunctionSchema& schema, std::span<const Argument> arguments,
              std::vector<IValue>& stack, bool wraps_numbers = false) {
  stack.clear();
  if (arguments.size() > schema.arguments().size()) return false;
  std::size_t used = 0;
  for (const c10::Argument& parameter : schema.arguments()) {
    const std::size_t position = stack.size();
    auto given = arguments.begin() + static_cast<std::ptrdiff_t>(std::min(position, arguments.size()));
    if (given == arguments.end() || !given->keyword.empty() || parameter.kwarg_only()) {
      given = std::ranges::find(arguments, parameter.name(), &Argument::keyword);
    }
    std::optional<IValue> value =
        given == arguments.end() ? parameter.default_value() : coerce(*given, parameter);
    if (!value && wraps_numbers && given != arguments.end()) value = as_wrapped_number(*given, parameter);
    if (!value) return false;
    used += given == arguments.end() ? 0 : 1;
    stack.push_back(std::move(*value));
  }
  return used == arguments.size();
}

/// A schema shows a dimension's name as a string, but the kernel wants it encoded as a symbol.
bool takes_dimension_names(const c10::FunctionSchema& schema) {
  return schema.name().starts_with("aten::") && schema.overload_name().find("name") != std::string::npos;
}

using Overloads = std::vector<c10::OperatorHandle>;

Overloads look_up(std::string_view name) {
  const auto dot = name.find('.');
  const std::string base(name.substr(0, dot));
  std::vector<c10::OperatorName> names;
  if (dot != std::string_view::npos) {
    const std::string_view overload = name.substr(dot + 1);
    names.emplace_back(base, std::string(overload == "default" ? "" : overload));
  } else if (base.find("::") != std::string::npos) {
    for (const auto& op : ::torch::jit::getAllOperatorsFor(c10::Symbol::fromQualString(base))) {
      if (op->isC10Op()) names.push_back(op->schema().operator_name());
    }
  }
  Overloads overloads;
  for (const c10::OperatorName& candidate : names) {
    const auto op = c10::Dispatcher::singleton().findSchema(candidate);
    if (op && !takes_dimension_names(op->schema())) overloads.push_back(*op);
  }
  return overloads;
}

/// Only torch's own operators are cached: others come and go with the libraries that define them.
const Overloads& overloads_of(std::string_view name, Overloads& scratch) {
  thread_local std::map<std::string, Overloads, std::less<>> cache;
  if (const auto cached = cache.find(name); cached != cache.end()) return cached->second;
  scratch = look_up(name);
  if (!scratch.empty() && name.starts_with("aten::")) cache.emplace(name, scratch);
  return scratch;
}

}  // namespace

std::optional<std::vector<const c10::FunctionSchema*>> matching_overloads(const NamedCall& call) {
  Overloads scratch;
  const Overloads& overloads = overloads_of(call.name, scratch);
  if (overloads.empty()) return std::nullopt;
  std::vector<const c10::FunctionSchema*> matches;
  std::vector<IValue> stack;
  for (const c10::OperatorHandle& op : overloads) {
    if (try_bind(op.schema(), call.arguments, stack)) matches.push_back(&op.schema());
  }
  return matches;
}

IValue run_operator(const NamedCall& call) {
  Overloads scratch;
  const Overloads& overloads = overloads_of(call.name, scratch);
  if (overloads.empty()) {
    throw InvalidArgument("there is no function or operator \"" + call.name +
                          "\"; name it like \"aten::add\", and load its library on the worker that runs it");
  }
  std::vector<IValue> stack;
  for (const c10::OperatorHandle& op : overloads) {
    if (!try_bind(op.schema(), call.arguments, stack, /*wraps_numbers=*/overloads.size() == 1)) continue;
    op.callBoxed(stack);
    if (stack.size() > 1) return c10::ivalue::Tuple::create(std::move(stack));
    return stack.empty() ? IValue() : std::move(stack.front());
  }
  std::string text = "the arguments fit no overload of " + call.name + ":";
  for (const c10::OperatorHandle& op : overloads) text += "\n  " + c10::toString(op.schema());
  throw InvalidArgument(text);
}

IValue run_script(::torch::jit::Function& function, const NamedCall& call) {
  std::vector<IValue> stack;
  if (!try_bind(function.getSchema(), call.arguments, stack))
    throw InvalidArgument("the arguments do not fit " + c10::toString(function.getSchema()));
  function.run(stack);
  return std::move(stack.at(0));
}

}  // namespace tensorway::rpc::detail
