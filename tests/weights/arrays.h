#pragma once

#include "tensorway/weights/array.h"

namespace tensorway::weights {

/// Zeros in row-major order, for a box of a tensor of 32-bit integers.
inline Array int_array(const std::string& name, const Dims& whole, const Box& box) {
  // One more, so that even empty arrays have addresses of their own.
  const auto memory = std::make_shared<std::vector<std::int32_t>>(element_count(box.shape) + 1);
  return {{name, "int32", {Format::kOpaque, 4}, whole},
          box,
          {memory->data(), 4 * (memory->size() - 1), memory},
          row_major_strides(box.shape, 4)};
}

inline std::span<std::int32_t> ints_of(const Array& array) {
  return {static_cast<std::int32_t*>(array.memory.data), array.memory.size / 4};
}

}  // namespace tensorway::weights
