#include "values.h"

#include <ATen/core/jit_type.h>
#include <pybind11/stl.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Size.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/csrc/utils/pybind.h>

#include "pickling.h"
#include "rref.h"
#include "tensorway/torch/devices.h"

// NOLINTBEGIN(misc-no-recursion): `kMaxDepth` and the codec bound the depth

namespace tensorway::python {
namespace {

using c10::IValue;

/// Stops the recursion into a list that contains itself. The codec has a lower limit of its own.
constexpr std::size_t kMaxDepth = 1024;

/// Python functions that the package installs on import. They are never freed.
py::handle find_tensors_in;
py::handle array_target_of;

bool is_a(PyObject* object, PyTypeObject& type, bool exact) {
  return exact ? Py_IS_TYPE(object, &type) != 0 : PyObject_TypeCheck(object, &type) != 0;
}

std::optional<IValue> text_to_ivalue(PyObject* text) {
  Py_ssize_t size = 0;
  if (const char* bytes = PyUnicode_AsUTF8AndSize(text, &size)) return std::string(bytes, size);
  PyErr_Clear();
  return std::nullopt;
}

std::optional<IValue> dict_to_ivalue(py::handle given, bool exact, std::size_t depth) {
  c10::impl::GenericDict dict(c10::AnyType::get(), c10::AnyType::get());
  for (const auto entry : py::reinterpret_borrow<py::dict>(given)) {
    std::optional<IValue> key = to_ivalue(entry.first, exact, depth + 1);
    std::optional<IValue> item = to_ivalue(entry.second, exact, depth + 1);
    if (!key || !item || !(key->isScalar() || key->isString() || key->isTensor() || key->isDevice()))
      return std::nullopt;
    dict.insert_or_assign(std::move(*key), std::move(*item));
  }
  return dict;
}

std::optional<IValue> sequence_to_ivalue(py::handle given, bool exact, std::size_t depth) {
  c10::impl::GenericList list(c10::AnyType::get());
  for (const py::handle element : given) {
    std::optional<IValue> item = to_ivalue(element, exact, depth + 1);
    if (!item) return std::nullopt;
    list.push_back(std::move(*item));
  }
  return PyList_Check(given.ptr()) ? IValue(list) : c10::ivalue::Tuple::create(list.vec());
}

py::list items_to_python(c10::ArrayRef<IValue> items, bool lists_as_tuples) {
  py::list list(items.size());
  for (std::size_t index = 0; index < items.size(); ++index)
    list[index] = to_python(items[index], lists_as_tuples);
  return list;
}

}  // namespace

std::optional<IValue> to_ivalue(py::handle value, bool exact, std::size_t depth) {
  PyObject* const object = value.ptr();
  if (THPVariable_CheckExact(object)) return THPVariable_Unpack(object);
  if (object == Py_None) return IValue();
  if (PyBool_Check(object)) return object == Py_True;
  if (is_a(object, PyFloat_Type, exact)) return PyFloat_AS_DOUBLE(object);
  if (is_a(object, PyLong_Type, exact)) {
    int overflow = 0;
    const std::int64_t number = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0 ? std::optional<IValue>(number) : std::nullopt;
  }
  if (is_a(object, PyComplex_Type, exact))
    return c10::complex<double>(PyComplex_RealAsDouble(object), PyComplex_ImagAsDouble(object));
  if (is_a(object, PyUnicode_Type, exact)) return text_to_ivalue(object);
  if (THPDevice_Check(object)) return reinterpret_cast<THPDevice*>(object)->device;
  if (const rpc::RRef* rref = as_rref(value)) return IValue(*rref);
  if (!exact && THPVariable_Check(object)) return THPVariable_Unpack(object);
  if (depth == kMaxDepth) return std::nullopt;
  if (const py::object inner = borrowed_value(value)) {
    const std::optional<IValue> converted = to_ivalue(inner, exact, depth + 1);
    return converted ? std::optional(rpc::borrowed(*converted)) : std::nullopt;
  }
  if (is_a(object, PyDict_Type, exact)) return dict_to_ivalue(value, exact, depth);
  if (is_a(object, PyList_Type, exact) || is_a(object, PyTuple_Type, exact) || THPSize_Check(object))
    return sequence_to_ivalue(value, exact, depth);
  return std::nullopt;
}

IValue require_ivalue(py::handle value) {
  if (std::optional<IValue> converted = to_ivalue(value, /*exact=*/false)) return std::move(*converted);
  throw InvalidArgument(std::string("an operator or a C++ worker cannot take this ") +
                        Py_TYPE(value.ptr())->tp_name +
                        ": only None, tensors, numbers, strings, devices and RRefs, and lists, tuples and "
                        "dicts of those");
}

py::object to_python(const IValue& value, bool lists_as_tuples) {
  if (value.isTensor()) return checked(THPVariable_Wrap(value.toTensor()));
  if (value.isList() && !lists_as_tuples) return items_to_python(value.toListRef(), false);
  if (value.isList()) return py::tuple(items_to_python(value.toListRef(), true));
  if (value.isTuple()) return py::tuple(items_to_python(value.toTupleRef().elements(), lists_as_tuples));
  if (value.isBool()) return py::bool_(value.toBool());
  if (value.isInt()) return py::int_(value.toInt());
  if (value.isDouble()) return py::float_(value.toDouble());
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isDevice()) return checked(THPDevice_New(value.toDevice()));
  if (value.isRRef()) return rref_to_python(rpc::RRef(value));
  if (value.isComplexDouble())
    return checked(PyComplex_FromDoubles(value.toComplexDouble().real(), value.toComplexDouble().imag()));
  if (value.isNone()) return py::none();
  if (!value.isGenericDict())
    throw InvalidArgument("Python cannot take a value of type " + value.type()->str());
  py::dict dict;
  for (const auto& entry : value.toGenericDict()) dict[to_python(entry.key())] = to_python(entry.value());
  return dict;
}

IValue targets_from_python(py::handle out, std::size_t depth) {
  PyObject* const object = out.ptr();
  if (object == Py_None) return {};
  if (THPVariable_Check(object)) {
    if (!THPVariable_Unpack(object).key_set().has(c10::DispatchKey::Python))
      return THPVariable_Unpack(object);
    throw InvalidArgument(std::string("`out` cannot take a ") + Py_TYPE(object)->tp_name +
                          ", a subclass that is more than its bytes; give " +
                          (py::hasattr(out, "to_local") ? "its to_local()" : "the tensors inside it"));
  }
  const bool mapping = PyDict_Check(object);
  if (depth == kMaxDepth) throw InvalidArgument("`out` is nested too deeply");
  if (!mapping && !PyList_Check(object) && !PyTuple_Check(object)) {
    // Numbers and strings are skipped, since a `state_dict` may hold them. Any other object is refused: it
    // may hide tensors, which would not be written.
    const bool atom =
        PyLong_Check(object) || PyFloat_Check(object) || PyUnicode_Check(object) || PyBytes_Check(object);
    if (depth > 0 && atom) return {};
    if (const py::object array = call(array_target_of, {out}); !array.is_none())
      return THPVariable_Unpack(array.ptr());
    throw py::type_error(
        std::string("out must be a tensor or NumPy array, or a list, tuple or dict of them, not ") +
        Py_TYPE(object)->tp_name);
  }
  c10::impl::GenericDict parts(c10::AnyType::get(), c10::AnyType::get());
  for (const py::handle item : out) {
    const py::handle part = mapping ? PyDict_GetItem(object, item.ptr()) : item;
    if (mapping && !PyUnicode_Check(item.ptr()) && !PyLong_CheckExact(item.ptr()))
      throw InvalidArgument("the keys in `out` must be strings or integers");
    parts.insert(mapping ? require_ivalue(item) : IValue(static_cast<std::int64_t>(parts.size())),
                 targets_from_python(part, depth + 1));
  }
  return parts;
}

rpc::Streams::Handover make_handover(const std::shared_ptr<rpc::Streams>& streams, py::handle value) {
  if (streams->empty()) return {};
  return {streams, rpc::device_memory_of(call(find_tensors_in, {value}).cast<std::vector<at::Tensor>>())};
}

void bind_values(py::module_& module) {
  module.def("install_arrays", [](py::function target_of) { array_target_of = target_of.release(); });
  module.def("install_devices", [](py::function find) { find_tensors_in = find.release(); });
}

}  // namespace tensorway::python

// NOLINTEND(misc-no-recursion)
