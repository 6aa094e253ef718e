#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/DimVector.h>

#include <cstdint>
#include <optional>
#include <utility>

namespace tensorway::rpc::detail {

/// The number of storage elements from a view's first element to its last, both included. Empty if the ranks
/// differ, a size or stride is negative, or the result overflows.
std::optional<std::int64_t> extent_of(c10::IntArrayRef sizes, c10::IntArrayRef strides);

/// How the elements of a strided tensor lie in its storage. Tensor messages, requests with `out=` and the
/// mesh's commands all describe tensors with it.
struct TensorLayout {
  static TensorLayout of(const at::TensorBase& tensor);

  /// Throws `InvalidMessage` unless the type is one of torch's and the last byte has a 64-bit offset. The
  /// other methods rely on that, so `read` checks it.
  void validate() const;

  /// The smallest storage that holds the tensor, in bytes. Zero if it has no elements.
  [[nodiscard]] std::size_t storage_bytes() const;
  /// Whether the tensor spans exactly as many storage elements as it has.
  [[nodiscard]] bool is_dense() const;
  /// A tensor with this layout over `storage`, which has at least `storage_bytes()`.
  [[nodiscard]] at::Tensor view(c10::Storage storage) const;
  /// Gives `conj` and `neg` to a new tensor, as `view` does.
  void set_lazy_flags(const at::Tensor& tensor) const;

  /// `storage` is the number by which the enclosing format names the tensor's storage, such as the index of a
  /// buffer. Files of `wire_serialize` hold these bytes, so they must not change. `out` is a `WireWriter` or
  /// a `wire::Writer`.
  template <typename Writer>
  void write(Writer& out, std::int32_t storage) const {
    out.put(dtype);
    out.put(storage);
    out.put(offset);
    for (const c10::DimVector* values : {&sizes, &strides}) {
      out.put(std::uint64_t{values->size()});
      for (const std::int64_t value : *values) out.put(value);
    }
    for (const bool bit : {conj, neg}) out.put(static_cast<std::uint8_t>(bit));
  }

  /// Gives the layout and the number of its storage. Throws `InvalidMessage`.
  template <typename Reader>
  static std::pair<TensorLayout, std::int32_t> read(Reader& in) {
    std::pair<TensorLayout, std::int32_t> result;
    auto& [layout, storage] = result;
    layout.dtype = in.template get<c10::ScalarType>();
    storage = in.template get<std::int32_t>();
    layout.offset = in.template get<std::int64_t>();
    for (c10::DimVector* values : {&layout.sizes, &layout.strides}) {
      for (auto left = in.template get<std::uint64_t>(); left > 0; --left)
        values->push_back(in.template get<std::int64_t>());
    }
    for (bool* bit : {&layout.conj, &layout.neg}) *bit = in.template get<std::uint8_t>() != 0;
    layout.validate();
    return result;
  }

  bool operator==(const TensorLayout&) const = default;

  c10::ScalarType dtype = at::kFloat;
  /// In elements, as the strides are.
  std::int64_t offset = 0;
  c10::DimVector sizes{};
  c10::DimVector strides{};
  /// Torch's flags for a conjugation or negation that it has not carried out yet.
  bool conj = false;
  bool neg = false;
};

}  // namespace tensorway::rpc::detail
