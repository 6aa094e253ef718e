#include "common/torch_state.h"

#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/_validate_sparse_compressed_tensor_args.h>
#include <ATen/ops/_validate_sparse_coo_tensor_args.h>
#include <ATen/ops/empty_ops.h>
#include <torch/csrc/distributed/autograd/context/container.h>
#include <torch/csrc/distributed/rpc/rref_context.h>

#include <algorithm>
#include <random>
#include <tuple>

#include "tensorway/torch/detail/torch_future.h"

namespace tensorway::rpc::detail {
namespace {

using ::torch::distributed::autograd::DistAutogradContainer;
using ::torch::distributed::rpc::GloballyUniqueId;
using ::torch::distributed::rpc::RpcAgent;
using ::torch::distributed::rpc::RRefContext;

// The members are private, and an explicit instantiation is the one place where C++ lets them be named.
// A torch that renames one fails to compile here.

struct Binding {
  friend auto members_of(Binding group);
};
struct Forks {
  friend auto members_of(Forks group);
};
struct Children {
  friend auto members_of(Children group);
};
struct Callbacks {
  friend auto members_of(Callbacks group);
};
struct Result {
  friend auto members_of(Result group);
};
struct Numbers {
  friend auto members_of(Numbers group);
};

template <typename Group, auto... kMembers>
struct Expose {
  friend auto members_of(Group /*group*/) { return std::tuple(kMembers...); }
};

template struct Expose<Binding, &RRefContext::agent_, &RRefContext::destroyed_,
                       &RRefContext::destroyedMutex_>;

template struct Expose<Forks, &RRefContext::forks_, &RRefContext::mutex_>;

template struct Expose<Children, &RRefContext::pendingChildren_, &RRefContext::mutex_>;

template struct Expose<Callbacks, &c10::ivalue::Future::callbacks_, &c10::ivalue::Future::mutex_>;

template struct Expose<Result, &c10::ivalue::Future::value_, &c10::ivalue::Future::completed_,
                       &c10::ivalue::Future::finished_cv_>;

template struct Expose<Numbers, &RRefContext::nextLocalId_, &DistAutogradContainer::getInstanceInternal,
                       &DistAutogradContainer::next_context_id_,
                       &DistAutogradContainer::next_autograd_message_id_>;

}  // namespace

void reopen_references(std::shared_ptr<RpcAgent> agent) {
  const auto [own_agent, closed, closed_mutex] = members_of(Binding());
  const auto [forks, forks_mutex] = members_of(Forks());
  RRefContext& references = RRefContext::getInstance();
  const std::scoped_lock lock(references.*closed_mutex, references.*forks_mutex);
  if (references.*own_agent == agent) return;
  const_cast<std::shared_ptr<RpcAgent>&>(references.*own_agent).swap(agent);
  // Left by a shutdown that was not graceful.
  (references.*forks).clear();
  references.*closed = false;
}

std::size_t count_callbacks(c10::ivalue::Future& future) {
  const auto [callbacks, mutex] = members_of(Callbacks());
  const std::lock_guard lock(future.*mutex);
  return (future.*callbacks).size();
}

bool complete_if_no_callbacks(c10::ivalue::Future& future, c10::IValue value) {
  const auto [callbacks, mutex] = members_of(Callbacks());
  const auto [result, completed, finished] = members_of(Result());
  {
    const std::lock_guard lock(future.*mutex);
    if (!(future.*callbacks).empty() || future.*completed) return false;
    future.*result = std::move(value);
    future.*completed = true;
  }
  (future.*finished).notify_all();
  return true;
}

bool has_fork(const GloballyUniqueId& reference, const GloballyUniqueId& fork) {
  const auto [forks, mutex] = members_of(Forks());
  RRefContext& references = RRefContext::getInstance();
  const std::lock_guard lock(references.*mutex);
  const auto found = (references.*forks).find(reference);
  return found != (references.*forks).end() && found->second.contains(fork);
}

bool is_passing_unmade_reference() {
  const auto [children, mutex] = members_of(Children());
  RRefContext& references = RRefContext::getInstance();
  const std::lock_guard lock(references.*mutex);
  return std::ranges::any_of(references.*children,
                             [](const auto& child) { return !child.second->confirmedByOwner(); });
}

std::int64_t next_reference_id() { return *std::get<0>(members_of(Numbers())); }

void draw_fresh_ids() {
  const auto [next_reference, find_contexts, next_context, next_message] = members_of(Numbers());
  // Autograd has 48 bits below the worker's id, and the upper half of them is left for counting.
  std::random_device entropy;
  const std::int64_t first = std::uniform_int_distribution<std::int64_t>(0, std::int64_t{1} << 47)(entropy);
  *next_reference = first;
  DistAutogradContainer& contexts = find_contexts();
  const std::int64_t own = std::int64_t{contexts.getWorkerId()} << 48;
  contexts.*next_context = own + first;
  contexts.*next_message = own + first;
}

void set_lazy_flags(const at::Tensor& tensor, bool conj, bool neg) {
  tensor._set_conj(conj);
  tensor._set_neg(neg);
}

const at::TensorBase& base_of(const at::TensorBase& view) { return view._base(); }

c10::Storage allocate_storage(c10::Device device, std::size_t size) {
  const c10::DispatchKeySet backend(c10::computeDispatchKey(at::kByte, at::kStrided, device));
  const c10::SymInt length(static_cast<std::int64_t>(size));
  return at::_ops::empty_memory_format::redispatch(backend, length, at::kByte, at::kStrided, device, false,
                                                   {})
      .storage();
}

std::vector<at::Tensor> sparse_parts(const at::Tensor& sparse) {
  if (sparse.is_sparse()) return {sparse._indices(), sparse._values()};
  if (sparse.layout() == at::kSparseCsr || sparse.layout() == at::kSparseBsr)
    return {sparse.crow_indices(), sparse.col_indices(), sparse.values()};
  return {sparse.ccol_indices(), sparse.row_indices(), sparse.values()};
}

at::Tensor make_coo(const at::Tensor& indices, const at::Tensor& values, c10::IntArrayRef sizes,
                    bool coalesced) {
  return at::_sparse_coo_tensor_unsafe(indices, values, sizes, values.options().layout(at::kSparse),
                                       coalesced);
}

at::Tensor make_compressed(const at::Tensor& compressed, const at::Tensor& plain, const at::Tensor& values,
                           c10::IntArrayRef sizes, c10::Layout layout) {
  return at::_sparse_compressed_tensor_unsafe(compressed, plain, values, sizes,
                                              values.options().layout(layout));
}

void validate_coo(const at::Tensor& indices, const at::Tensor& values, c10::IntArrayRef sizes) {
  at::_validate_sparse_coo_tensor_args(indices, values, sizes);
}

void validate_compressed(const at::Tensor& compressed, const at::Tensor& plain, const at::Tensor& values,
                         c10::IntArrayRef sizes, c10::Layout layout) {
  at::_validate_sparse_compressed_tensor_args(compressed, plain, values, sizes, layout);
}

}  // namespace tensorway::rpc::detail
