#include "pickling.h"

#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_variable.h>

#include <array>
#include <utility>

#include "host_buffers.h"
#include "main_module.h"
#include "rref.h"
#include "tensorway/torch/detail/borrowing.h"

namespace tensorway::python {
namespace {

/// Python objects that the package installs on import. They are never freed.
struct PicklingHooks {
  py::handle new_pickler;
  py::handle dump_by_value;
  py::handle special_types;
  py::handle reduce_special;
  py::handle reduce_array;
  py::handle borrowed_type;
  py::handle first;
  py::handle without_borrowing;
  py::handle loads;
  py::handle tensor;
  py::handle parameter;
  py::handle rref;
  py::handle memo_name;
  py::handle first_memo;
  std::string_view memo_prefix;
} pickling_hooks;

/// A pickler that is not in use, and its bound method.
struct Pickler {
  py::handle pickler;
  py::handle dump;
};

Pickler spare_pickler;

struct PickleOutput {
  rpc::detail::UnencodedMessage& unencoded;
  Arrays arrays;
  bool honours_borrowed;
  /// How many `Borrowed` are around what is being pickled.
  std::size_t borrowed_depth = 0;

  /// Appends a tensor to the message, and returns its index.
  Py_ssize_t add(const at::Tensor& tensor) {
    unencoded.tensors.push_back(borrowed_depth > 0 && honours_borrowed ? rpc::detail::borrow(tensor)
                                                                       : tensor);
    return static_cast<Py_ssize_t>(unencoded.tensors.size() - 1);
  }
};

/// A marker that is pickled right after the value of a `Borrowed`, so that `reduce` sees where that ends.
struct EndOfBorrowed {};

/// The message that this thread is pickling or unpickling, since pickle's callbacks get no context argument.
/// Scopes nest, because a `__reduce__` may itself make a call.
template <typename T>
class ThreadCurrent {
 public:
  explicit ThreadCurrent(T& value) : outer_(std::exchange(slot(), &value)) {}
  ThreadCurrent(const ThreadCurrent&) = delete;
  ThreadCurrent& operator=(const ThreadCurrent&) = delete;
  ~ThreadCurrent() { slot() = outer_; }

  static T* get() {
    if (slot() == nullptr) PyErr_SetString(PyExc_RuntimeError, "this works only inside a tensorway call");
    return slot();
  }

 private:
  static T*& slot() {
    thread_local T* value = nullptr;
    return value;
  }

  T* outer_;
};

using PickleInput = const rpc::detail::DecodedMessage;

/// Shields the C API from C++ exceptions.
template <PyObject* (*Body)(PyObject*)>
PyObject* c_function(PyObject* /*module*/, PyObject* argument) {
  try {
    return Body(argument);
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  } catch (const std::exception&) {
    torch::translate_exception_to_python(std::current_exception());
    return nullptr;
  }
}

PyObject* write(PyObject* data) {
  PickleOutput* output = ThreadCurrent<PickleOutput>::get();
  Py_buffer view;
  if (output == nullptr || PyObject_GetBuffer(data, &view, PyBUF_ANY_CONTIGUOUS) != 0) return nullptr;
  const std::unique_ptr<Py_buffer, decltype(&PyBuffer_Release)> release(&view, PyBuffer_Release);
  const auto size = static_cast<std::size_t>(view.len);
  std::string& payload = output->unencoded.payload;
  if (size >= kLargeObjectBytes && output->arrays != Arrays::kInPickle) {
    if (const at::Tensor bytes = take_out_of_pickle(payload, data, size, output->unencoded.tensors.size());
        bytes.defined()) {
      output->add(bytes);
      Py_RETURN_NONE;
    }
  }
  payload.append(static_cast<const char*>(view.buf), size);
  Py_RETURN_NONE;
}

bool has_attributes(PyObject* object) {
  PyObject** dict = _PyObject_GetDictPtr(object);
  return dict != nullptr && *dict != nullptr && PyDict_GET_SIZE(*dict) != 0;
}

/// A pickler's `reducer_override`. Unlike `persistent_id` it is not asked about numbers, strings and
/// containers, and pickle's memo keeps the identity of a tensor that occurs twice.
PyObject* reduce(PyObject* object) {
  if (THPVariable_CheckExact(object) && !has_attributes(object)) {
    PickleOutput* output = ThreadCurrent<PickleOutput>::get();
    if (output == nullptr) return nullptr;
    const bool plain = py::type::handle_of(object).ptr() == THPVariableClass;
    return Py_BuildValue("O(n)", (plain ? pickling_hooks.tensor : pickling_hooks.parameter).ptr(),
                         output->add(THPVariable_Unpack(object)));
  }
  if (py::object definition = reduce_main_definition(object)) return definition.release().ptr();
  if (const rpc::RRef* rref = as_rref(object)) {
    PickleOutput* output = ThreadCurrent<PickleOutput>::get();
    if (output == nullptr) return nullptr;
    std::vector<rpc::Reference>& references = output->unencoded.references;
    references.push_back(rpc::detail::RRefAccess::reference(*rref));
    return Py_BuildValue("O(n)", pickling_hooks.rref.ptr(), static_cast<Py_ssize_t>(references.size() - 1));
  }
  if (PyCFunction_Check(object) || PyFunction_Check(object) || PyType_Check(object)) Py_RETURN_NOTIMPLEMENTED;
  PickleOutput* const output = ThreadCurrent<PickleOutput>::get();
  if (output == nullptr) return nullptr;
  if (const py::object value = borrowed_value(object)) {
    ++output->borrowed_depth;
    return Py_BuildValue("O(OO)", pickling_hooks.first.ptr(), value.ptr(), py::cast(EndOfBorrowed()).ptr());
  }
  if (output->borrowed_depth > 0 && py::isinstance<EndOfBorrowed>(object)) {
    --output->borrowed_depth;
    return Py_BuildValue("O()", &PyTuple_Type);
  }
  if (output->arrays == Arrays::kAllAsTensors && is_numpy_array(object))
    return PyObject_CallOneArg(pickling_hooks.reduce_array.ptr(), object);
  for (const py::handle type : py::reinterpret_borrow<py::tuple>(pickling_hooks.special_types)) {
    if (PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(type.ptr())) != 0) {
      return PyObject_CallOneArg(pickling_hooks.reduce_special.ptr(), object);
    }
  }
  Py_RETURN_NOTIMPLEMENTED;
}

template <PyObject** Class>
PyObject* restore(PyObject* number) {
  PickleInput* input = ThreadCurrent<PickleInput>::get();
  if (input == nullptr) return nullptr;
  const auto index = py::cast<std::size_t>(number);
  return THPVariable_Wrap(input->tensors.at(index), reinterpret_cast<PyTypeObject*>(*Class));
}

PyObject* restore_large_object(PyObject* fields) {
  PickleInput* input = ThreadCurrent<PickleInput>::get();
  if (input == nullptr) return nullptr;
  const auto [index, opcode] = py::cast<std::pair<std::size_t, int>>(fields);
  return large_object_from(input->tensors.at(index), opcode).release().ptr();
}

PyObject* restore_rref(PyObject* number) {
  PickleInput* input = ThreadCurrent<PickleInput>::get();
  if (input == nullptr) return nullptr;
  const auto index = py::cast<std::size_t>(number);
  if (index >= input->references.size()) throw InvalidMessage("malformed message: a reference is missing");
  return rref_to_python(rpc::detail::RRefAccess::make(input->references[index])).release().ptr();
}

// Pickle imports a function's module at both ends of each message, which would take a quarter of a call with
// one tensor. So a pickler starts with `tensor` in its memo, and a prefix puts it into the unpickler's.
void dump_by_reference(py::handle value, const PickleOutput& output) {
  auto pickler = py::reinterpret_steal<py::object>(std::exchange(spare_pickler.pickler, {}));
  auto dump = py::reinterpret_steal<py::object>(std::exchange(spare_pickler.dump, {}));
  const auto reset_memo = [&] { py::setattr(pickler, pickling_hooks.memo_name, pickling_hooks.first_memo); };
  if (!pickler) {
    pickler = call(pickling_hooks.new_pickler);
    dump = pickler.attr("dump");
    reset_memo();
  }
  output.unencoded.payload += pickling_hooks.memo_prefix;
  call(dump, {value});
  reset_memo();
  if (!spare_pickler.dump) spare_pickler = {pickler.release(), dump.release()};
}

}  // namespace

py::object borrowed_value(py::handle object) {
  return py::type::handle_of(object).is(pickling_hooks.borrowed_type) ? object.attr("value") : py::object();
}

py::object without_borrowing(py::object value) {
  if (THPVariable_CheckExact(value.ptr())) return value;
  return call(pickling_hooks.without_borrowing, {value});
}

void dump(py::handle value, rpc::detail::UnencodedMessage& unencoded, Arrays arrays, bool honour_borrowed) {
  PickleOutput output{unencoded, arrays, honour_borrowed};
  const ThreadCurrent<PickleOutput> current(output);
  const std::size_t start = unencoded.payload.size();
  try {
    return dump_by_reference(value, output);
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
  }
  unencoded.payload.resize(start);
  unencoded.tensors.clear();
  unencoded.references.clear();
  output.borrowed_depth = 0;
  call(pickling_hooks.dump_by_value, {value});
}

py::object load(PickleInput& message, std::size_t offset) {
  if (offset > message.payload.size()) throw InvalidMessage("malformed message: it is cut short");
  const ThreadCurrent<PickleInput> current(message);
  // The view ends with this call: pickle keeps no reference to its input.
  return call(pickling_hooks.loads, {py::memoryview::from_memory(message.payload.substr(offset))});
}

void bind_pickling(py::module_& module) {
  // Not through pybind11: these run once for each tensor, and pickle must find the last four by name.
  static std::array<PyMethodDef, 7> functions{
      {{"write", c_function<write>, METH_O, nullptr},
       {"reduce", c_function<reduce>, METH_O, nullptr},
       {"tensor", c_function<restore<&THPVariableClass>>, METH_O, nullptr},
       {"parameter", c_function<restore<&ParameterClass>>, METH_O, nullptr},
       {"large_object", c_function<restore_large_object>, METH_O, nullptr},
       {"rref", c_function<restore_rref>, METH_O, nullptr},
       {}}};
  if (PyModule_AddFunctions(module.ptr(), functions.data()) != 0) throw py::error_already_set();
  pickling_hooks.tensor = py::object(module.attr("tensor")).release();
  pickling_hooks.parameter = py::object(module.attr("parameter")).release();
  pickling_hooks.rref = py::object(module.attr("rref")).release();
  pickling_hooks.loads = py::object(py::module_::import("pickle").attr("loads")).release();

  module.def("install_pickling",
             [](py::function new_pickler, py::function dump_by_value, py::tuple special_types,
                py::function reduce_special, py::function reduce_array) {
               pickling_hooks.reduce_array = reduce_array.release();
               pickling_hooks.new_pickler = new_pickler.release();
               pickling_hooks.dump_by_value = dump_by_value.release();
               pickling_hooks.special_types = special_types.release();
               pickling_hooks.reduce_special = reduce_special.release();
             });
  module.def("install_memo", [](py::object first_memo, py::bytes prefix) {
    pickling_hooks.memo_name = checked(PyUnicode_InternFromString("memo")).release();
    pickling_hooks.first_memo = first_memo.release();
    pickling_hooks.memo_prefix = prefix;
    prefix.release();
  });
  module.attr("first_tensor") = pickling_hooks.tensor;
  const py::class_<EndOfBorrowed> end_of_borrowed(module, "EndOfBorrowed");
  module.def("borrowed_alias", rpc::detail::borrow);
  module.def("install_borrowing", [](py::type borrowed, py::function first, py::function without) {
    pickling_hooks.borrowed_type = borrowed.release();
    pickling_hooks.first = first.release();
    pickling_hooks.without_borrowing = without.release();
  });
  module.def("dumps", [](py::handle value) {
    rpc::detail::UnencodedMessage unencoded;
    dump(value, unencoded, Arrays::kInPickle);
    py::list rrefs;
    for (rpc::Reference& reference : unencoded.references)
      rrefs.append(rref_to_python(rpc::detail::RRefAccess::make(std::move(reference))));
    return py::make_tuple(py::bytes(unencoded.payload), std::move(unencoded.tensors), rrefs);
  });
  module.def("loads", [](const py::bytes& pickle, std::vector<at::Tensor> tensors, const py::list& rrefs) {
    std::vector<rpc::Reference> references;
    for (const py::handle rref : rrefs)
      references.push_back(rpc::detail::RRefAccess::reference(rref.attr("_handle").cast<const rpc::RRef&>()));
    return load({rpc::MessageType::PYTHON_RET, pickle, std::move(tensors), references});
  });
}

}  // namespace tensorway::python
