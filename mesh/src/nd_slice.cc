#include "tensorway/mesh/nd_slice.h"

#include <algorithm>
#include <stdexcept>
#include <string>

#include "tensorway/error.h"

namespace tensorway::mesh {

NDSlice::NDSlice(std::int64_t offset, Ints sizes, Ints strides)
    : offset_(offset), sizes_(std::move(sizes)), strides_(std::move(strides)) {
  constexpr std::int64_t kRanks = std::int64_t{1} << 32;
  if (sizes_.size() != strides_.size()) throw InvalidArgument("sizes and strides must have the same length");
  for (std::size_t dim = 0; dim < sizes_.size(); ++dim) {
    if (sizes_[dim] <= 0 || strides_[dim] <= 0) throw InvalidArgument("sizes and strides must be positive");
    if (sizes_[dim] > 1) nesting_.push_back(dim);
  }
  std::ranges::sort(nesting_, {}, [this](std::size_t dim) { return strides_[dim]; });
  const auto check_range = [](bool fits) {
    if (!fits) throw InvalidArgument("ranks must be from 0 to 2^32 - 1");
  };
  check_range(offset >= 0 && offset < kRanks);
  // The distance between the first and last rank that the dimensions so far span.
  std::int64_t reach = 0;
  for (const std::size_t dim : nesting_) {
    if (strides_[dim] <= reach)
      throw InvalidArgument("dimension " + std::to_string(dim) + " overlaps those with smaller strides");
    check_range(sizes_[dim] - 1 <= (kRanks - 1 - offset - reach) / strides_[dim]);
    reach += (sizes_[dim] - 1) * strides_[dim];
    size_ *= sizes_[dim];
  }
  std::ranges::reverse(nesting_);
}

std::int64_t NDSlice::at(std::int64_t index) const {
  if (index < 0 || index >= size_) throw std::out_of_range("NDSlice index out of range");
  std::int64_t rank = offset_;
  for (std::size_t dim = sizes_.size(); dim-- > 0; index /= sizes_[dim])
    rank += index % sizes_[dim] * strides_[dim];
  return rank;
}

std::int64_t NDSlice::at(std::span<const std::int64_t> coordinates) const {
  if (coordinates.size() != sizes_.size())
    throw std::out_of_range("expected " + std::to_string(sizes_.size()) + " coordinates");
  std::int64_t rank = offset_;
  for (std::size_t dim = 0; dim < sizes_.size(); ++dim) {
    if (coordinates[dim] < 0 || coordinates[dim] >= sizes_[dim])
      throw std::out_of_range("the coordinate of dimension " + std::to_string(dim) + " is out of range");
    rank += coordinates[dim] * strides_[dim];
  }
  return rank;
}

std::optional<NDSlice::Ints> NDSlice::coordinates(std::int64_t rank) const {
  if (rank < offset_) return std::nullopt;
  std::int64_t rest = rank - offset_;
  Ints found(sizes_.size());
  for (const std::size_t dim : nesting_) {
    found[dim] = rest / strides_[dim];
    if (found[dim] >= sizes_[dim]) return std::nullopt;
    rest %= strides_[dim];
  }
  return rest == 0 ? std::optional(found) : std::nullopt;
}

std::optional<std::int64_t> NDSlice::index(std::int64_t rank) const {
  const std::optional<Ints> found = coordinates(rank);
  if (!found) return std::nullopt;
  std::int64_t index = 0;
  for (std::size_t dim = 0; dim < sizes_.size(); ++dim) index = index * sizes_[dim] + (*found)[dim];
  return index;
}

}  // namespace tensorway::mesh
