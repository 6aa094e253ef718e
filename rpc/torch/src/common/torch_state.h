#pragma once

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <memory>
#include <vector>

namespace c10::ivalue {
struct Future;
}

namespace torch::distributed::rpc {
class RpcAgent;
struct GloballyUniqueId;
}  // namespace torch::distributed::rpc

// All uses of torch's private names: members that it declares private, and functions whose names begin with
// an underscore. A new release of torch may change those, and then only torch_state.cc has to follow.

namespace tensorway::rpc::detail {

/// Makes torch's references use `agent`. Otherwise they stay with the process's first agent, and after its
/// shutdown can neither be passed on nor freed. No other thread may be using references.
void reopen_references(std::shared_ptr<::torch::distributed::rpc::RpcAgent> agent);

/// Makes torch number references and autograd contexts from a random start. Otherwise a restarted worker
/// repeats the numbers of the dead one, and is given the values and gradients that others still hold for
/// that.
void draw_fresh_ids();

std::size_t count_callbacks(c10::ivalue::Future& future);

/// Whether this worker owns `reference`, and counts `fork` among its users.
bool has_fork(const ::torch::distributed::rpc::GloballyUniqueId& reference,
              const ::torch::distributed::rpc::GloballyUniqueId& fork);

/// Whether a reference whose value its owner may not have made yet has been put into a message that is yet to
/// arrive.
bool is_passing_unmade_reference();

/// Changes whenever a reference is made or put into a message.
std::int64_t next_reference_id();

/// Sets the flags by which torch marks a conjugation or negation that it has not carried out yet.
void set_lazy_flags(const at::Tensor& tensor, bool conj, bool neg);

/// The tensor that `view` is a view of.
const at::TensorBase& base_of(const at::TensorBase& view);

/// Allocates on the current stream, bypassing this thread's dispatch modes and tracer.
c10::Storage allocate_storage(c10::Device device, std::size_t size);

/// The dense tensors that a sparse one consists of: one or two of indices, and then the values.
std::vector<at::Tensor> sparse_parts(const at::Tensor& sparse);

// These do not check the indices.
at::Tensor make_coo(const at::Tensor& indices, const at::Tensor& values, c10::IntArrayRef sizes,
                    bool coalesced);
at::Tensor make_compressed(const at::Tensor& compressed, const at::Tensor& plain, const at::Tensor& values,
                           c10::IntArrayRef sizes, c10::Layout layout);

// Torch's own checks for those two. They throw `c10::Error`.
void validate_coo(const at::Tensor& indices, const at::Tensor& values, c10::IntArrayRef sizes);
void validate_compressed(const at::Tensor& compressed, const at::Tensor& plain, const at::Tensor& values,
                         c10::IntArrayRef sizes, c10::Layout layout);

}  // namespace tensorway::rpc::detail
