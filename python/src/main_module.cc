#include "main_module.h"

#include <array>
#include <cstring>

namespace tensorway::python {
namespace {

/// Set once on import, and never freed. An entry of either cache is a tuple: the definition, the bindings
/// that it depends on and, in `sent`, its reduction for pickle.
struct MainModule {
  py::handle describe;
  py::handle find;
  py::handle module_key;
  /// By qualified name.
  PyObject* sent = nullptr;
  /// By description.
  PyObject* received = nullptr;
} main_module;

/// Whether no binding of the entry has changed. A binding is (dict or class, name, its value or None), or
/// (function, None, its code).
bool is_current(PyObject* entry) {
  PyObject* const bindings = PyTuple_GET_ITEM(entry, 1);
  for (Py_ssize_t index = 0; index < PyList_GET_SIZE(bindings); ++index) {
    PyObject* const binding = PyList_GET_ITEM(bindings, index);
    PyObject* const place = PyTuple_GET_ITEM(binding, 0);
    PyObject* const now =
        PyFunction_Check(place)
            ? PyFunction_GET_CODE(place)
            : PyDict_GetItem(PyType_Check(place) ? reinterpret_cast<PyTypeObject*>(place)->tp_dict : place,
                             PyTuple_GET_ITEM(binding, 1));
    if ((now != nullptr ? now : Py_None) != PyTuple_GET_ITEM(binding, 2)) return false;
  }
  return true;
}

bool is_main_module_name(PyObject* module) {
  return module != nullptr && PyUnicode_Check(module) &&
         (PyUnicode_CompareWithASCIIString(module, "__main__") == 0 ||
          PyUnicode_CompareWithASCIIString(module, "__mp_main__") == 0);
}

/// The qualified name of a function or class that `__main__` defines. Null for any other object.
py::object name_in_main(PyObject* object) {
  if (PyFunction_Check(object)) {
    const auto* function = reinterpret_cast<PyFunctionObject*>(object);
    return py::reinterpret_borrow<py::object>(
        is_main_module_name(function->func_module) ? function->func_qualname : nullptr);
  }
  if (PyType_Check(object)) {
    const auto* type = reinterpret_cast<PyHeapTypeObject*>(object);
    const bool own = (type->ht_type.tp_flags & Py_TPFLAGS_HEAPTYPE) != 0 &&
                     is_main_module_name(PyDict_GetItem(type->ht_type.tp_dict, main_module.module_key.ptr()));
    return py::reinterpret_borrow<py::object>(own ? type->ht_qualname : nullptr);
  }
  if (std::strcmp(Py_TYPE(object)->tp_name, "functools._lru_cache_wrapper") != 0) return {};
  const bool own = is_main_module_name(py::getattr(object, main_module.module_key, py::none()).ptr());
  return own ? py::getattr(object, "__qualname__", py::none()) : py::object();
}

PyObject* restore_definition(PyObject* /*module*/, PyObject* description) {
  PyObject* const known = PyDict_GetItem(main_module.received, description);
  if (known != nullptr && is_current(known)) return Py_NewRef(PyTuple_GET_ITEM(known, 0));
  const auto found =
      py::reinterpret_steal<py::object>(PyObject_CallOneArg(main_module.find.ptr(), description));
  if (!found || PyDict_SetItem(main_module.received, description, found.ptr()) != 0) return nullptr;
  return Py_NewRef(PyTuple_GET_ITEM(found.ptr(), 0));
}

}  // namespace

py::object reduce_main_definition(py::handle object) {
  const py::object name = name_in_main(object.ptr());
  if (!name) return {};
  auto entry = py::reinterpret_borrow<py::object>(PyDict_GetItem(main_module.sent, name.ptr()));
  if (!entry || PyTuple_GET_ITEM(entry.ptr(), 0) != object.ptr() || !is_current(entry.ptr())) {
    entry = call(main_module.describe, {object});
    if (entry.is_none()) return {};
    py::handle(main_module.sent)[name] = entry;
  }
  return py::reinterpret_borrow<py::object>(PyTuple_GET_ITEM(entry.ptr(), 2));
}

void bind_main_module(py::module_& module) {
  // Not through pybind11: it runs for each call, and pickle must find it by name.
  static std::array<PyMethodDef, 2> functions{{{"definition", restore_definition, METH_O, nullptr}, {}}};
  if (PyModule_AddFunctions(module.ptr(), functions.data()) != 0) throw py::error_already_set();
  main_module.module_key = checked(PyUnicode_InternFromString("__module__")).release();
  main_module.sent = py::dict().release().ptr();
  main_module.received = py::dict().release().ptr();
  module.def("install_main_module", [](py::function describe, py::function find) {
    main_module.describe = describe.release();
    main_module.find = find.release();
  });
}

}  // namespace tensorway::python
