#include "autograd.h"

#include <pybind11/stl.h>
#include <torch/csrc/utils/pybind.h>

#include "tensorway/torch/detail/autograd.h"

namespace tensorway::python {
namespace {

using rpc::detail::Autograd;
using rpc::detail::AutogradContextPtr;
using rpc::detail::AutogradScope;

/// A context from its `with` to the end of that. Under the GIL.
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

}  // namespace

void bind_autograd(py::module_& module) {
  py::class_<OpenContext>(module, "OpenContext").def("id", &OpenContext::id).def("end", &OpenContext::end);
  py::class_<Autograd, std::shared_ptr<Autograd>>(module, "Autograd")
      .def("begin", [](Autograd& autograd) { return OpenContext(autograd); })
      .def("backward", backward)
      .def("gradients", gradients);
}

}  // namespace tensorway::python
