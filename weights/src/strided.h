#pragma once

#include <algorithm>
#include <cstdlib>
#include <span>
#include <vector>

namespace tensorway::weights {

/// One dimension of two views of the same shape, with their strides in bytes.
struct Axis {
  std::int64_t length;
  std::int64_t stride;
  std::int64_t other_stride;
};

/// The axes of views that are not empty, innermost first by the first view's memory, and with those joined
/// that both views can step through as one. There is at least one. Empty strides mean row-major order.
inline std::vector<Axis> simplest_axes(std::span<const std::int64_t> shape,
                                       std::span<const std::int64_t> strides, std::int64_t width,
                                       std::span<const std::int64_t> other_strides,
                                       std::int64_t other_width) {
  std::vector<Axis> axes;
  axes.reserve(shape.size() + 1);
  std::int64_t count = 1;
  for (std::size_t dim = shape.size(); dim-- > 0; count *= shape[dim]) {
    if (shape[dim] == 1) continue;
    axes.push_back({shape[dim], strides.empty() ? count * width : strides[dim],
                    other_strides.empty() ? count * other_width : other_strides[dim]});
  }
  if (axes.empty()) axes.push_back({1, width, other_width});
  std::ranges::sort(axes, {}, [](const Axis& axis) { return std::abs(axis.stride); });
  std::size_t last = 0;
  for (const Axis& outer : std::span(axes).subspan(1)) {
    Axis& inner = axes[last];
    if (outer.stride == inner.length * inner.stride &&
        outer.other_stride == inner.length * inner.other_stride) {
      inner.length *= outer.length;
    } else {
      axes[++last] = outer;
    }
  }
  axes.resize(last + 1);
  return axes;
}

/// Calls `visit(offset, other_offset)` for each combination of indices along `axes`, innermost fastest.
template <typename Visit>
void for_each_offset(std::span<const Axis> axes, const Visit& visit, std::int64_t offset = 0,
                     std::int64_t other_offset = 0) {
  if (axes.empty()) return visit(offset, other_offset);
  const Axis& outer = axes.back();
  for (std::int64_t index = 0; index < outer.length; ++index) {
    for_each_offset(axes.first(axes.size() - 1), visit, offset + index * outer.stride,
                    other_offset + index * outer.other_stride);
  }
}

}  // namespace tensorway::weights
