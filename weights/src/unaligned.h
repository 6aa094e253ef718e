#pragma once

#include <cstddef>
#include <cstring>

namespace tensorway::weights {

/// Element `index` of an array of `T` at any address.
template <typename T>
T load(const std::byte* array, std::size_t index = 0) {
  T value;
  std::memcpy(&value, array + index * sizeof value, sizeof value);
  return value;
}

template <typename T>
void store(std::byte* array, std::size_t index, T value) {
  std::memcpy(array + index * sizeof value, &value, sizeof value);
}

}  // namespace tensorway::weights
