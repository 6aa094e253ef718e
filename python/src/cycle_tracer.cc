#include "cycle_tracer.h"

#include <unordered_map>

#include "calls.h"
#include "rref.h"

// Finds the RRefs that only RRef values keep alive. As in Python's own collector, an object is reachable from
// outside if its reference count exceeds the references that other objects hold, and so is everything that it
// refers to. Here the reference that an RRef's owner holds to its value also counts as internal.

namespace tensorway::python {
namespace {

using Node = rpc::HeapGraph::Node;

template <typename Visit>
void for_each_referent(PyObject* object, Visit visit) {
  const visitproc call_visit = [](PyObject* referent, void* state) {
    (*static_cast<Visit*>(state))(referent);
    return 0;
  };
  if (PyObject_IS_GC(object) != 0) Py_TYPE(object)->tp_traverse(object, call_visit, &visit);
}

/// Holds the GIL throughout and runs no Python code, so that no reference count changes.
class HeapWalk {
 public:
  /// `values` are those of the RRefs that this worker owns, with null for one that is no Python object.
  HeapWalk(const py::list& all_objects, std::vector<PyObject*> values) : values_(std::move(values)) {
    external_refs_.reserve(all_objects.size());
    for (const py::handle object : all_objects) external_refs_[object.ptr()] = Py_REFCNT(object.ptr()) - 1;
    const auto count_internal = [this](PyObject* referent) {
      // `gc.get_objects` lists only containers, so RRef handles are added here.
      if (as_rref_handle(referent) != nullptr) external_refs_.try_emplace(referent, Py_REFCNT(referent));
      if (const auto found = external_refs_.find(referent); found != external_refs_.end()) --found->second;
    };
    for (const py::handle object : all_objects) for_each_referent(object.ptr(), count_internal);
    for (PyObject* value : values_) {
      if (value != nullptr) count_internal(value);
    }
    drop_externally_reachable();
  }

  /// The graph from the values to the RRefs that they hold, without objects that lead to no RRef. Appends the
  /// RRef handles to `pins`, which keeps them alive.
  rpc::HeapGraph graph(py::list& pins) {
    std::unordered_multimap<PyObject*, PyObject*> referrers;
    for (const auto& entry : external_refs_) {
      for_each_referent(entry.first, [&](PyObject* referent) {
        if (external_refs_.contains(referent)) referrers.emplace(referent, entry.first);
      });
    }
    rpc::HeapGraph graph;
    std::unordered_map<PyObject*, Node> nodes;
    std::vector<PyObject*> pending;
    const auto node_of = [&](PyObject* object) {
      const auto [entry, fresh] = nodes.try_emplace(object, static_cast<Node>(values_.size() + nodes.size()));
      if (fresh) pending.push_back(object);
      return entry->second;
    };
    for (const auto& entry : external_refs_) {
      const rpc::RRef* handle = as_rref_handle(entry.first);
      if (handle == nullptr) continue;
      graph.references.emplace_back(node_of(entry.first), rpc::detail::RRefAccess::reference(*handle));
      pins.append(py::handle(entry.first));
    }
    while (!pending.empty()) {
      PyObject* const object = pending.back();
      pending.pop_back();
      for (auto [referrer, end] = referrers.equal_range(object); referrer != end; ++referrer)
        graph.edges.emplace_back(node_of(referrer->second), node_of(object));
    }
    for (Node value = 0; value < values_.size(); ++value) {
      if (nodes.contains(values_[value])) graph.edges.emplace_back(value, nodes[values_[value]]);
    }
    return graph;
  }

 private:
  void drop_externally_reachable() {
    std::vector<PyObject*> pending;
    for (const auto& [object, count] : external_refs_) {
      if (count != 0) pending.push_back(object);
    }
    for (PyObject* object : pending) external_refs_.erase(object);
    while (!pending.empty()) {
      PyObject* const object = pending.back();
      pending.pop_back();
      for_each_referent(object, [&](PyObject* referent) {
        if (external_refs_.erase(referent) != 0) pending.push_back(referent);
      });
    }
  }

  const std::vector<PyObject*> values_;
  /// Each object's count of references from outside. After construction it has only the objects that are not
  /// reachable from outside.
  std::unordered_map<PyObject*, Py_ssize_t> external_refs_;
};

}  // namespace

rpc::Tracer python_tracer() {
  const auto tidy = [] {
    run_user_code([] { call(py::object(py::module_::import("gc").attr("collect"))); });
  };
  const auto trace = [](std::span<const std::shared_ptr<rpc::Value>> values) {
    const Gil gil;
    std::vector<PyObject*> objects;
    for (const std::shared_ptr<rpc::Value>& value : values) {
      const auto* python = dynamic_cast<const PythonRRefValue*>(value.get());
      objects.push_back(python != nullptr ? python->value().ptr() : nullptr);
    }
    py::list pins;
    // The list includes Python's uncollected garbage, which may be all that holds an RRef.
    rpc::HeapGraph graph =
        HeapWalk(call(py::object(py::module_::import("gc").attr("get_objects"))), std::move(objects))
            .graph(pins);
    graph.pins = std::make_shared<GilSafeObject>(std::move(pins));
    return graph;
  };
  return {tidy, trace};
}

}  // namespace tensorway::python
