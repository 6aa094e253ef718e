#include "tracer.h"

#include <unordered_map>

#include "calls.h"
#include "rref.h"

// As in Python's own collector, an object is held from outside if it has more references than other objects
// account for, and so is all that it leads to. Here the values' own references are accounted for too.

namespace tensorway::python {
namespace {

using Node = rpc::HeapGraph::Node;

template <typename Visit>
void for_each_held(PyObject* object, Visit visit) {
  const visitproc call_visit = [](PyObject* held, void* state) {
    (*static_cast<Visit*>(state))(held);
    return 0;
  };
  if (PyObject_IS_GC(object) != 0) Py_TYPE(object)->tp_traverse(object, call_visit, &visit);
}

/// Under the GIL throughout, and runs no Python code, so that no count changes.
class HeapWalk {
 public:
  /// `values` has null for one that is not Python's.
  HeapWalk(const py::list& everything, std::vector<PyObject*> values) : values_(std::move(values)) {
    unexplained_.reserve(everything.size());
    for (const py::handle object : everything) unexplained_[object.ptr()] = Py_REFCNT(object.ptr()) - 1;
    const auto explain = [this](PyObject* held) {
      // The collector lists only objects that hold others.
      if (handle_in(held) != nullptr) unexplained_.try_emplace(held, Py_REFCNT(held));
      if (const auto found = unexplained_.find(held); found != unexplained_.end()) --found->second;
    };
    for (const py::handle object : everything) for_each_held(object.ptr(), explain);
    for (PyObject* value : values_) {
      if (value != nullptr) explain(value);
    }
    forget_what_is_held_from_outside();
  }

  /// Without the objects that lead to no reference. Adds the handles that it finds to `pins`.
  rpc::HeapGraph graph(py::list& pins) {
    std::unordered_multimap<PyObject*, PyObject*> holders;
    for (const auto& entry : unexplained_) {
      for_each_held(entry.first, [&](PyObject* held) {
        if (unexplained_.contains(held)) holders.emplace(held, entry.first);
      });
    }
    rpc::HeapGraph graph;
    std::unordered_map<PyObject*, Node> nodes;
    std::vector<PyObject*> open;
    const auto node_of = [&](PyObject* object) {
      const auto [entry, fresh] = nodes.try_emplace(object, static_cast<Node>(values_.size() + nodes.size()));
      if (fresh) open.push_back(object);
      return entry->second;
    };
    for (const auto& entry : unexplained_) {
      const rpc::RRef* handle = handle_in(entry.first);
      if (handle == nullptr) continue;
      graph.references.emplace_back(node_of(entry.first), rpc::detail::RRefAccess::reference(*handle));
      pins.append(py::handle(entry.first));
    }
    while (!open.empty()) {
      PyObject* const object = open.back();
      open.pop_back();
      for (auto [holder, end] = holders.equal_range(object); holder != end; ++holder)
        graph.edges.emplace_back(node_of(holder->second), node_of(object));
    }
    for (Node value = 0; value < values_.size(); ++value) {
      if (nodes.contains(values_[value])) graph.edges.emplace_back(value, nodes[values_[value]]);
    }
    return graph;
  }

 private:
  void forget_what_is_held_from_outside() {
    std::vector<PyObject*> open;
    for (const auto& [object, count] : unexplained_) {
      if (count != 0) open.push_back(object);
    }
    for (PyObject* object : open) unexplained_.erase(object);
    while (!open.empty()) {
      PyObject* const object = open.back();
      open.pop_back();
      for_each_held(object, [&](PyObject* held) {
        if (unexplained_.erase(held) != 0) open.push_back(held);
      });
    }
  }

  const std::vector<PyObject*> values_;
  /// Each object's count of references from outside. In the end, just the objects that no such one leads to.
  std::unordered_map<PyObject*, Py_ssize_t> unexplained_;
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
      const auto* python = dynamic_cast<const PythonOutcome*>(value.get());
      objects.push_back(python != nullptr ? python->value().ptr() : nullptr);
    }
    py::list pins;
    // Python's own garbage too, which may be all that holds a reference.
    rpc::HeapGraph graph =
        HeapWalk(call(py::object(py::module_::import("gc").attr("get_objects"))), std::move(objects))
            .graph(pins);
    graph.pins = std::make_shared<Held>(std::move(pins));
    return graph;
  };
  return {tidy, trace};
}

}  // namespace tensorway::python
