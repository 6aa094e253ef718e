#pragma once

#include <ATen/core/Tensor.h>

// Marks that spare a tensor the copy when it is sent. They lie on an alias, so the user's tensor has none.

namespace tensorway::rpc::detail {

/// An alias in the same autograd graph, which nobody writes until it has been sent. Only a dense tensor can
/// be borrowed; any other is given back as it is.
at::Tensor borrow(const at::Tensor& tensor);

enum class Mark : std::uint8_t {
  kNone,
  kBorrowed,
  /// It lies in another library's memory, which nothing but this tensor can reach any more.
  kUnshared,
};

Mark copy_hint_of(const at::Tensor& tensor);
/// Only for a tensor that was made for a message.
void set_mark(const at::Tensor& tensor, Mark mark);

/// Whether the tensor has just `owners` owners. A Python object that nothing else refers to does not count.
bool has_only_owners(const at::TensorBase& tensor, std::size_t owners);

}  // namespace tensorway::rpc::detail
