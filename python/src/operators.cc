#include "operators.h"

#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Layout.h>
#include <torch/csrc/MemoryFormat.h>
#include <torch/csrc/Size.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>

#include "tensorway/torch/operators.h"

namespace tensorway::python {
namespace {

using c10::IValue;

/// Only exact types: a subclass may mean something else to the local call.
std::optional<IValue> to_item(PyObject* object) {
  if (THPVariable_CheckExact(object)) return THPVariable_Unpack(object);
  if (object == Py_None) return IValue();
  if (PyBool_Check(object)) return object == Py_True;
  if (PyFloat_CheckExact(object)) return PyFloat_AS_DOUBLE(object);
  if (PyLong_CheckExact(object)) {
    int overflow = 0;
    const std::int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0 ? std::optional<IValue>(value) : std::nullopt;
  }
  if (PyComplex_CheckExact(object)) {
    return c10::complex<double>(PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object));
  }
  if (PyUnicode_CheckExact(object) && PyUnicode_IS_ASCII(object)) return py::cast<std::string>(object);
  if (THPDevice_Check(object)) return reinterpret_cast<THPDevice*>(object)->device;
  return std::nullopt;
}

std::optional<decltype(rpc::Argument::value)> to_value(PyObject* object) {
  if (std::optional<IValue> item = to_item(object)) return std::move(*item);
  if (THPDtype_Check(object)) return reinterpret_cast<THPDtype*>(object)->scalar_type;
  if (THPLayout_Check(object)) return reinterpret_cast<THPLayout*>(object)->layout;
  if (THPMemoryFormat_Check(object)) return reinterpret_cast<THPMemoryFormat*>(object)->memory_format;
  if (!PyList_CheckExact(object) && !PyTuple_CheckExact(object) && !THPSize_Check(object))
    return std::nullopt;
  c10::impl::GenericList list(c10::AnyType::get());
  for (const py::handle element : py::handle(object)) {
    std::optional<IValue> item = to_item(element.ptr());
    if (!item) return std::nullopt;
    list.push_back(std::move(*item));
  }
  return IValue(list);
}

bool add_argument(rpc::OperatorCall& call, py::handle object, std::string keyword) {
  auto value = to_value(object.ptr());
  if (value) call.arguments.push_back({std::move(*value), std::move(keyword)});
  return value.has_value();
}

/// Whether `to_python` gives a result of this type as the local call would. A dtype, say, comes as an
/// integer.
bool is_plain(const c10::Argument& result) {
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
bool binding_differs(const c10::FunctionSchema& schema, const rpc::OperatorCall& call) {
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

py::object to_python(const IValue& value, ResultStyle style);

// NOLINTNEXTLINE(misc-no-recursion): the codec bounds the depth of lists
py::object to_python(c10::ArrayRef<IValue> values, ResultStyle style, bool as_tuple) {
  py::list list(values.size());
  for (std::size_t index = 0; index < values.size(); ++index) list[index] = to_python(values[index], style);
  return as_tuple ? py::object(py::tuple(list)) : py::object(list);
}

// NOLINTNEXTLINE(misc-no-recursion): the codec bounds the depth of lists
py::object to_python(const IValue& value, ResultStyle style) {
  if (value.isTensor()) return checked(THPVariable_Wrap(value.toTensor()));
  if (value.isList()) return to_python(value.toListRef(), style, style.lists_as_tuples);
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isDevice()) return checked(THPDevice_New(value.toDevice()));
  if (!value.isComplexDouble()) return py::none();
  return checked(PyComplex_FromDoubles(value.toComplexDouble().real(), value.toComplexDouble().imag()));
}

}  // namespace

OperatorRequest operator_request(const py::tuple& target, const py::tuple& args, py::handle kwargs) {
  const bool is_torch_function = target[1].cast<bool>();
  rpc::OperatorCall call{.name = target[0].cast<std::string>()};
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

  OperatorRequest request{.style = {.lists_as_tuples = is_torch_function}};
  // The callee may have an operator that is unknown here.
  if (const auto overloads = rpc::matching_overloads(call)) {
    if (overloads->empty()) return {.mismatch = true};
    // Where several fit, the local call has an order of preference that only Python knows.
    const std::vector<c10::Argument>& results = overloads->front()->returns();
    if (overloads->size() > 1 || !std::ranges::all_of(results, is_plain)) return {};
    if (is_torch_function && binding_differs(*overloads->front(), call)) return {};
    if (results.size() > 1 && !results.front().name().empty() && !target[2].is_none()) {
      request.style.named_tuple = target[2].ptr();
    }
  }
  request.message = rpc::operator_request(call);
  return request;
}

py::object operator_result(const rpc::Message& response, ResultStyle style) {
  const std::vector<IValue> results = rpc::operator_results(response);
  if (results.empty()) return py::none();
  if (results.size() == 1) return to_python(results.front(), style);
  const py::object tuple = to_python(results, style, /*as_tuple=*/true);
  return style.named_tuple ? style.named_tuple(tuple) : tuple;
}

}  // namespace tensorway::python
