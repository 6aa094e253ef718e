#include "tensorway/torch/detail/borrowing.h"

#include <c10/core/GradMode.h>

#include "codec/values.h"
#include "tensorway/torch/worker.h"

namespace tensorway::rpc {
namespace detail {
namespace {

struct CopyHintMeta final : c10::BackendMeta {
  explicit CopyHintMeta(CopyHint kind) : hint(kind) {}
  const CopyHint hint;
};

}  // namespace

at::Tensor borrow(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.is_nested() || tensor.is_quantized() ||
      tensor.key_set().has(c10::DispatchKey::Python) ||
      tensor.unsafeGetTensorImpl()->get_backend_meta() != nullptr) {
    return tensor;
  }
  const c10::AutoGradMode keep_grad_mode(true);
  at::Tensor alias = tensor.alias();
  set_copy_hint(alias, CopyHint::kBorrowed);
  return alias;
}

CopyHint copy_hint_of(const at::Tensor& tensor) {
  const auto* meta = dynamic_cast<const CopyHintMeta*>(tensor.unsafeGetTensorImpl()->get_backend_meta());
  return meta == nullptr ? CopyHint::kNone : meta->hint;
}

void set_copy_hint(const at::Tensor& tensor, CopyHint hint) {
  if (hint == copy_hint_of(tensor)) return;
  tensor.unsafeGetTensorImpl()->set_backend_meta(
      hint == CopyHint::kNone ? nullptr : c10::make_intrusive<CopyHintMeta>(hint));
}

bool has_only_owners(const at::TensorBase& tensor, std::size_t owners) {
  const bool python = tensor.unsafeGetTensorImpl()->pyobj_slot()->has_unique_reference();
  return tensor.use_count() == owners + (python ? 1 : 0);
}

}  // namespace detail

c10::IValue borrowed(const c10::IValue& value) {
  return detail::map_leaves(value, [](const c10::IValue& leaf) {
    return leaf.isTensor() ? detail::borrow(leaf.toTensor()) : leaf;
  });
}

}  // namespace tensorway::rpc
