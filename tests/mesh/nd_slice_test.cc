#include "tensorway/mesh/nd_slice.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "tensorway/error.h"

namespace tensorway::mesh {
namespace {

TEST(NDSlice, LookupsInvertTheSequence) {
  std::mt19937 random(1);
  for (int round = 0; round < 200; ++round) {
    std::vector<std::size_t> order(random() % 4);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::shuffle(order, random);
    NDSlice::Ints sizes(order.size());
    NDSlice::Ints strides(order.size());
    std::int64_t reach = 0;
    for (const std::size_t dim : order) {
      sizes[dim] = 1 + static_cast<std::int64_t>(random() % 3);
      strides[dim] = reach + 1 + static_cast<std::int64_t>(random() % 3);
      reach += (sizes[dim] - 1) * strides[dim];
    }
    const NDSlice slice(5, sizes, strides);
    std::int64_t members = 0;
    for (std::int64_t rank = 0; rank < reach + 10; ++rank) {
      const std::optional<std::int64_t> index = slice.index(rank);
      if (!index) continue;
      ++members;
      EXPECT_EQ(slice.at(*index), rank);
      EXPECT_EQ(slice.at(slice.coordinates(rank).value()), rank);
    }
    EXPECT_EQ(members, slice.size());
  }
}

TEST(NDSlice, RefusesRanksThatOverflow) {
  constexpr std::int64_t kLast = (std::int64_t{1} << 32) - 1;
  EXPECT_EQ(NDSlice(0, {2}, {kLast}).at(1), kLast);
  EXPECT_THROW(NDSlice(1, {2}, {kLast}), InvalidArgument);
  EXPECT_THROW(NDSlice(0, {INT64_MAX}, {INT64_MAX}), InvalidArgument);
}

}  // namespace
}  // namespace tensorway::mesh
