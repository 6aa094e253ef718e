#pragma once

#include "interpreter.h"
#include "tensorway/torch/detail/autograd.h"

namespace tensorway::python {

/// A `LeafFinder`: the parameters of the `DistributedDataParallel` module that made this node, if one did.
/// Takes the GIL itself.
std::vector<at::Tensor> ddp_parameters_behind(const torch::autograd::Edge& to_node);

void bind_autograd(py::module_& module);

}  // namespace tensorway::python
