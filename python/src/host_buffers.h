#pragma once

#include <string_view>

#include "interpreter.h"
#include "tensorway/torch/detail/message_forms.h"

// The memory of NumPy arrays, `bytes` and the like, as tensors of a message. All under the GIL.

namespace tensorway::python {

/// A `write` of at least this many bytes from pickle is one object's data: its frames are smaller.
inline constexpr std::size_t kLargeObjectBytes = std::size_t{256} << 10;

/// If `pickle` ends with the opcode that announces `data`, replaces that by a call which makes the object
/// from the tensor numbered `index`, and gives that tensor. Else gives an undefined one.
at::Tensor take_out_of_pickle(std::string& pickle, py::handle data, std::size_t size, std::size_t index);

/// The call that `take_out_of_pickle` inserts: rebuilds the object from its tensor. `opcode` gives its type.
py::object large_object_from(const at::Tensor& arrived, int opcode);

/// Marks the arrays that only the message refers to, so that they are sent without a snapshot.
void mark_unshared_arrays(std::span<const at::Tensor> tensors);

/// `source` if it is a tensor, or the tensor under a NumPy array that was received into `out`. Undefined for
/// anything else.
at::Tensor tensor_behind(py::handle source);

bool is_numpy_array(py::handle object);

void bind_host_buffers(py::module_& module);

}  // namespace tensorway::python
