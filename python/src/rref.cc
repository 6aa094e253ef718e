#include "rref.h"

#include "calls.h"
#include "pickling.h"
#include "tensorway/torch/detail/operators.h"
#include "tensorway/torch/detail/seconds.h"
#include "tensorway/torch/detail/server.h"
#include "values.h"

namespace tensorway::python {
namespace {

using rpc::detail::RRefAccess;

/// Set once on import, and never dropped.
struct RRefTypes {
  PyTypeObject* rref = nullptr;
  PyTypeObject* handle = nullptr;
  py::handle slot_name;
  py::handle missing_method_slot;
} rref_types;

py::object to_here(const rpc::RRef& rref, double seconds, py::handle out) {
  const Timeout timeout = rpc::detail::to_timeout(seconds);
  const c10::IValue targets = targets_from_python(out);
  if (rref.is_owner() && targets.isNone()) return local_value(rref, timeout);
  Future<rpc::Message> response;
  {
    const NoGil no_gil;
    const SendOptions options{.timeout = timeout, .wait_for_room = wait_for_room};
    response = RRefAccess::fetch_now(rref, /*for_python=*/true, options, signal_check(), targets);
  }
  return response_value(rpc::detail::decode_response(response.get()), {.max_nesting = max_nesting_of(rref)});
}

}  // namespace

const rpc::RRef* as_rref_handle(py::handle object) {
  return Py_IS_TYPE(object.ptr(), rref_types.handle) != 0 ? object.cast<const rpc::RRef*>() : nullptr;
}

const rpc::RRef* as_rref(py::handle object) {
  if (PyObject_TypeCheck(object.ptr(), rref_types.rref) == 0) return nullptr;
  return as_rref_handle(checked(PyObject_GetAttr(object.ptr(), rref_types.slot_name.ptr())));
}

py::object rref_to_python(rpc::RRef rref) {
  py::object object = checked(rref_types.rref->tp_alloc(rref_types.rref, 0));
  py::setattr(object, rref_types.slot_name, py::cast(std::move(rref)));
  py::setattr(object, rref_types.missing_method_slot, py::none());
  return object;
}

PythonRRefValue::PythonRRefValue(py::object value, const std::shared_ptr<rpc::Streams>& streams)
    : value_(without_borrowing(std::move(value))) {
  handover = make_handover(streams, value_.get());
}

rpc::detail::UnencodedMessage PythonRRefValue::pickled(bool in_place) const {
  try {
    return python_result(value(), in_place, /*for_rref=*/true);
  } catch (const py::error_already_set& error) {
    return python_failure(error, {}, "call");
  }
}

rpc::detail::UnencodedMessage PythonRRefValue::encode(bool for_python, std::size_t max_nesting) const {
  if (!for_python) return rpc::detail::write_result(to_ivalue(), max_nesting);
  const Gil gil;
  return pickled(/*in_place=*/false);
}

rpc::Message PythonRRefValue::make_response(const rpc::detail::Reply& reply, bool for_python) const {
  rpc::Message response;
  // The GIL is kept from the pickle to the copies, so that no other thread changes the value in between.
  run_user_code([&] {
    response = for_python ? reply.make_response(pickled(reply.in_place()))
                          : RRefValue::make_response(reply, for_python);
  });
  return response;
}

c10::IValue PythonRRefValue::to_ivalue() const {
  const Gil gil;
  return require_ivalue(value());
}

py::object local_value(const rpc::RRef& rref, Timeout timeout) {
  std::shared_ptr<rpc::detail::RRefValue> outcome;
  {
    // Getting the GIL back from a busy thread takes milliseconds.
    std::optional<NoGil> no_gil;
    if (!RRefAccess::reference(rref).value().done() || RRefAccess::creating(rref)) no_gil.emplace();
    outcome = RRefAccess::outcome(rref, timeout, signal_check());
  }
  if (const auto* python = dynamic_cast<const PythonRRefValue*>(outcome.get()))
    return py::reinterpret_borrow<py::object>(python->value());
  const std::size_t max_nesting = max_nesting_of(rref);
  return response_value(outcome->encode(/*for_python=*/true, max_nesting).as_decoded(),
                        {.max_nesting = max_nesting});
}

void bind_rref(py::module_& module) {
  const auto handle =
      py::class_<rpc::RRef>(module, "Handle", py::is_final())
          .def("to_here", to_here)
          .def("local_value", [](const rpc::RRef& rref) { return local_value(rref); })
          .def("is_owner", &rpc::RRef::is_owner)
          .def("confirmed", &rpc::RRef::confirmed_by_owner)
          .def("checked_owner",
               [](const rpc::RRef& rref) {
                 RRefAccess::check(rref);
                 return rref.owner().id;
               })
          .def("owner",
               [](const rpc::RRef& rref) { return py::make_tuple(rref.owner().name, rref.owner().id); })
          .def("holder",
               [](const rpc::RRef& rref) {
                 const rpc::WorkerInfo& self = RRefAccess::reference(rref).agent().self();
                 return py::make_tuple(self.name, self.id, RRefAccess::reference(rref).fork());
               })
          .def("id", [](const rpc::RRef& rref) {
            const rpc::ReferenceId& id = RRefAccess::reference(rref).id();
            return py::make_tuple(id.creator, id.number, id.incarnation);
          });
  rref_types.handle = reinterpret_cast<PyTypeObject*>(handle.inc_ref().ptr());
  rref_types.slot_name = checked(PyUnicode_InternFromString("_handle")).release();
  rref_types.missing_method_slot = checked(PyUnicode_InternFromString("_missing_method")).release();
  module.def("install_rref",
             [](py::type type) { rref_types.rref = reinterpret_cast<PyTypeObject*>(type.release().ptr()); });
}

}  // namespace tensorway::python
