#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

namespace tensorway::mesh {

/// The ranks `offset + coordinates · strides`, with the last dimension running fastest. A plain value.
class NDSlice {
 public:
  using Ints = std::vector<std::int64_t>;

  /// Throws `InvalidArgument` for unequal lengths, a size or stride that is not positive, dimensions that
  /// overlap, or ranks outside 0 to 2^32 - 1.
  NDSlice(std::int64_t offset, Ints sizes, Ints strides);

  [[nodiscard]] std::int64_t offset() const { return offset_; }
  [[nodiscard]] const Ints& sizes() const { return sizes_; }
  [[nodiscard]] const Ints& strides() const { return strides_; }
  [[nodiscard]] std::int64_t size() const { return size_; }

  /// These throw `std::out_of_range`.
  [[nodiscard]] std::int64_t at(std::int64_t index) const;
  [[nodiscard]] std::int64_t at(std::span<const std::int64_t> coordinates) const;

  /// The inverses of `at`; empty for a rank that is no member.
  [[nodiscard]] std::optional<std::int64_t> index(std::int64_t rank) const;
  [[nodiscard]] std::optional<Ints> coordinates(std::int64_t rank) const;

  bool operator==(const NDSlice&) const = default;

 private:
  std::int64_t offset_;
  Ints sizes_;
  Ints strides_;
  std::int64_t size_ = 1;
  /// The dimensions longer than 1, widest stride first.
  std::vector<std::size_t> nesting_;
};

}  // namespace tensorway::mesh
