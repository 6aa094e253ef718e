#pragma once

#include <ATen/core/Tensor.h>

// Hints that let a tensor be sent without a snapshot copy. They are put on an alias, so the user's tensor is
// unchanged.

namespace tensorway::rpc::detail {

/// Returns a marked alias, in the same autograd graph. The caller promises that nobody writes it until it has
/// been sent. Only a strided tensor can be borrowed; any other is returned as it is.
at::Tensor borrow(const at::Tensor& tensor);

enum class CopyHint : std::uint8_t {
  kNone,
  kBorrowed,
  /// The memory is another library's, such as NumPy's, but nothing except this tensor can reach it any more.
  kUnshared,
};

CopyHint copy_hint_of(const at::Tensor& tensor);
/// Only for a tensor that was made for a message.
void set_copy_hint(const at::Tensor& tensor, CopyHint hint);

/// Whether the tensor has just `owners` owners. A Python object that nothing else refers to does not count.
bool has_only_owners(const at::TensorBase& tensor, std::size_t owners);

}  // namespace tensorway::rpc::detail
