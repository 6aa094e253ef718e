#pragma once

#include <array>
#include <span>

#include "tensorway/detail/pool.h"

namespace tensorway::detail {

/// Room for an array whose size is set once. Up to `InlineCount` elements need no allocation.
template <typename T, std::size_t InlineCount>
class SmallArray {
 public:
  /// The elements are default-initialised.
  std::span<T> allocate(std::size_t count) {
    if (count <= InlineCount) return {inline_.data(), count};
    pooled_.resize(count);
    return pooled_;
  }

 private:
  std::array<T, InlineCount> inline_;
  Vector<T> pooled_;
};

}  // namespace tensorway::detail
