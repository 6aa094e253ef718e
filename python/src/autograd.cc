#include "autograd.h"

#include <pybind11/stl.h>
#include <torch/csrc/autograd/python_cpp_function.h>
#include <torch/csrc/utils/pybind.h>

#include "tensorway/torch/detail/updates.h"

namespace tensorway::python {
namespace {

using rpc::detail::Autograd;
using rpc::detail::AutogradContextPtr;
using rpc::detail::AutogradScope;

/// An autograd context, for the duration of its `with` block. Under the GIL.
class OpenContext {
 public:
  explicit OpenContext(Autograd& autograd) : autograd_(autograd.shared_from_this()) {
    if (AutogradScope::current())
      throw std::runtime_error("Already have an autograd context id for this thread");
    context_ = autograd.begin();
    AutogradScope::exchange(context_);
  }

  [[nodiscard]] std::int64_t id() const { return Autograd::id_of(*context_); }

  void end() {
    if (AutogradScope::current() == context_) AutogradScope::exchange(nullptr);
    const NoGil no_gil;
    autograd_->end(*context_);
  }

 private:
  const std::shared_ptr<Autograd> autograd_;
  AutogradContextPtr context_;
};

void backward(Autograd& autograd, std::int64_t context, const std::vector<at::Tensor>& roots,
              bool retain_graph) {
  const InterruptCheck check = signal_check();
  const NoGil no_gil;
  Autograd::backward(autograd.at(context), roots, retain_graph, check);
}

py::dict gradients(Autograd& autograd, std::int64_t id, bool must_exist) {
  Autograd::Gradients found;
  if (const AutogradContextPtr context = must_exist ? autograd.at(id) : autograd.find(id)) {
    const NoGil no_gil;
    found = Autograd::gradients(*context);
  }
  py::dict all;
  for (const auto& [leaf, gradient] : found) all[py::cast(leaf)] = gradient;
  return all;
}

/// A `ParameterUpdate`, for the duration of a `with` block. Under the GIL.
class OpenUpdate {
 public:
  explicit OpenUpdate(std::vector<at::Tensor> parameters) : parameters_(std::move(parameters)) {}

  void begin() {
    const NoGil no_gil;
    update_.emplace(parameters_);
  }
  void end(const py::args& /*error*/) { update_.reset(); }

 private:
  const std::vector<at::Tensor> parameters_;
  std::optional<rpc::detail::ParameterUpdate> update_;
};

void wait_releasing_gil_if_held(c10::function_ref<void()> wait) {
  std::optional<NoGil> no_gil;
  if (PyGILState_Check() != 0) no_gil.emplace();
  wait();
}

}  // namespace

std::vector<at::Tensor> ddp_parameters_behind(const torch::autograd::Edge& to_node) {
  // DDP adds this node if the model may have unused parameters, which get the other replicas' gradients.
  if (to_node.function->name() != "_DDPSinkBackward") return {};
  const Gil gil;
  try {
    const py::object model =
        checked(torch::autograd::functionToPyObject(to_node.function)).attr("ddp_weakref")();
    if (model.is_none()) return {};
    if (model.attr("static_graph").cast<bool>()) {
      throw InvalidArgument(
          "DistributedDataParallel with static_graph=True cannot take part in a distributed backward pass; "
          "use find_unused_parameters=True instead");
    }
    return py::list(model.attr("parameters")()).cast<std::vector<at::Tensor>>();
  } catch (const py::error_already_set& error) {
    throw RemoteError(error.what());
  }
}

void bind_autograd(py::module_& module) {
  rpc::detail::ParameterRead::set_waiter(wait_releasing_gil_if_held);
  py::class_<OpenUpdate>(module, "ParameterUpdate")
      .def(py::init<std::vector<at::Tensor>>())
      .def("__enter__", &OpenUpdate::begin)
      .def("__exit__", &OpenUpdate::end);
  py::class_<OpenContext>(module, "OpenContext").def("id", &OpenContext::id).def("end", &OpenContext::end);
  py::class_<Autograd, std::shared_ptr<Autograd>>(module, "Autograd")
      .def("begin", [](Autograd& autograd) { return OpenContext(autograd); })
      .def("backward", backward)
      .def("gradients", gradients);
}

}  // namespace tensorway::python
