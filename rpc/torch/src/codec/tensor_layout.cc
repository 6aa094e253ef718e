#include "tensorway/torch/detail/tensor_layout.h"

#include <c10/util/safe_numerics.h>

#include <algorithm>

#include "common/torch_state.h"
#include "common/wire.h"

namespace tensorway::rpc::detail {

std::optional<std::int64_t> extent_of(c10::IntArrayRef sizes, c10::IntArrayRef strides) {
  const auto negative = [](std::int64_t value) { return value < 0; };
  if (sizes.size() != strides.size() || std::ranges::any_of(sizes, negative) ||
      std::ranges::any_of(strides, negative)) {
    return std::nullopt;
  }
  if (std::ranges::count(sizes, 0) != 0) return 0;
  std::int64_t extent = 1;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    std::int64_t step = 0;
    if (__builtin_mul_overflow(sizes[dim] - 1, strides[dim], &step) ||
        __builtin_add_overflow(extent, step, &extent)) {
      return std::nullopt;
    }
  }
  return extent;
}

TensorLayout TensorLayout::of(const at::TensorBase& tensor) {
  return {tensor.scalar_type(),
          tensor.storage_offset(),
          c10::DimVector(tensor.sizes()),
          c10::DimVector(tensor.strides()),
          tensor.is_conj(),
          tensor.is_neg()};
}

void TensorLayout::validate() const {
  const std::optional<std::int64_t> extent = extent_of(sizes, strides);
  std::int64_t end = 0;
  wire::require(static_cast<std::uint8_t>(dtype) < static_cast<std::uint8_t>(c10::ScalarType::Undefined) &&
                    extent && offset >= 0 && !__builtin_add_overflow(offset, *extent, &end) &&
                    !__builtin_mul_overflow(end, c10::elementSize(dtype), &end),
                "a tensor has an impossible shape or type");
}

std::size_t TensorLayout::storage_bytes() const {
  const std::int64_t extent = extent_of(sizes, strides).value();
  return extent == 0 ? 0 : static_cast<std::size_t>(offset + extent) * c10::elementSize(dtype);
}

bool TensorLayout::is_dense() const {
  std::uint64_t elements = 0;
  return !c10::safe_multiplies_u64(sizes, &elements) &&
         std::cmp_equal(elements, extent_of(sizes, strides).value());
}

at::Tensor TensorLayout::view(c10::Storage storage) const {
  const c10::DispatchKeySet backend(c10::computeDispatchKey(dtype, at::kStrided, storage.device()));
  at::Tensor tensor =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), backend, c10::scalarTypeToTypeMeta(dtype));
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(sizes, strides, offset);
  set_lazy_flags(tensor);
  return tensor;
}

void TensorLayout::set_lazy_flags(const at::Tensor& tensor) const {
  if (conj || neg) detail::set_lazy_flags(tensor, conj, neg);
}

}  // namespace tensorway::rpc::detail
