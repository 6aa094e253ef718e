#pragma once

#include <string_view>

#include "interpreter.h"
#include "tensorway/torch/detail/parcel.h"

// The memory of NumPy arrays, `bytes` and the like, as tensors of a message. All under the GIL.

namespace tensorway::python {

/// From this size on, pickle hands an object's bytes to its file by themselves: no frame is so large.
inline constexpr std::size_t kLargeObjectBytes = std::size_t{256} << 10;

/// If `pickle` ends with the opcode that announces `data`, replaces that by a call which makes the object
/// from the tensor numbered `index`, and gives that tensor. Else gives an undefined one.
at::Tensor take_out_of_pickle(std::string& pickle, py::handle data, std::size_t size, std::size_t index);

/// What that call does. `opcode` tells the object's type.
py::object large_object_from(const at::Tensor& arrived, int opcode);

/// Spares the copy for each array that only the message refers to.
void mark_unshared_arrays(std::span<const at::Tensor> tensors);

/// A tensor, or that behind an array of a result in place. Undefined for anything else.
at::Tensor tensor_behind(py::handle source);

bool is_numpy_array(py::handle object);

void bind_host_buffers(py::module_& module);

}  // namespace tensorway::python
