#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <tuple>
#include <vector>

#include "tensorway/buffer.h"
#include "tensorway/weights/element_type.h"

namespace tensorway::weights {

/// Positive, and increasing within one run of a trainer. 0 stands for none.
using Version = std::int64_t;

/// One number for each dimension.
using Dims = std::vector<std::int64_t>;

inline constexpr std::size_t kMaxDims = 64;
/// Of a tensor and of a snapshot. Sums and products of two checked sizes therefore cannot overflow.
inline constexpr std::int64_t kMaxBytes = std::int64_t{1} << 46;

/// A rectangular part of a tensor, in elements.
struct Box {
  Dims offset;
  Dims shape;

  [[nodiscard]] bool empty() const;
  /// Whether it has the dimensions of `whole` and lies inside it.
  [[nodiscard]] bool fits(const Dims& whole) const;
  auto operator<=>(const Box&) const = default;  // NOLINT(modernize-use-nullptr): it means the implicit 0
  static auto fields(auto& self) { return std::tie(self.offset, self.shape); }
};

/// What all holders of a tensor must agree on.
struct TensorSpec {
  std::string name;
  /// Such as "bfloat16". It tells opaque types of one width apart.
  std::string dtype;
  ElementType type;
  Dims shape;

  /// Whether it is within the limits above.
  [[nodiscard]] bool valid() const;
  bool operator==(const TensorSpec&) const = default;
  static auto fields(auto& self) { return std::tie(self.name, self.dtype, self.type, self.shape); }
};

/// The user's memory for one box of a tensor: a source at a publisher, a target at a subscriber.
struct Array {
  TensorSpec tensor;
  Box box;
  /// Starts at the box's first element.
  Buffer memory;
  /// In bytes, and of any sign.
  Dims strides;
};

/// Throws `InvalidArgument`, naming the tensor, if an array is over a limit or its box does not fit.
void check_arrays(std::span<const Array> arrays);

/// Equal for arrays that are the very same elements in the same order.
using ViewKey = std::tuple<Device, void*, Format, std::uint32_t, Dims, Dims>;
ViewKey view_key(const Array& array);

/// The size of `shape` in row-major order. Empty if a length is negative or the size is over `kMaxBytes`.
std::optional<std::int64_t> checked_bytes(std::span<const std::int64_t> shape, std::int64_t width);
std::int64_t element_count(std::span<const std::int64_t> shape);
Dims row_major_strides(std::span<const std::int64_t> shape, std::int64_t width);

/// "[2, 3]", for messages.
std::string describe(const Dims& dims);
/// "bfloat16[2, 3]".
std::string describe(const TensorSpec& tensor);
/// `tensor "name"`.
std::string label(const TensorSpec& tensor);

}  // namespace tensorway::weights
