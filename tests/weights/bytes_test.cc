// Deltas, checksums and the check for overlapping targets.

#include <gtest/gtest.h>

#include <random>
#include <set>

#include "tensorway/weights/checksum.h"
#include "tensorway/weights/delta.h"
#include "tensorway/weights/overlap.h"

namespace tensorway::weights {
namespace {

using Words = std::vector<std::uint16_t>;

Bytes bytes_in(const Words& words) { return std::as_bytes(std::span(words)); }

TEST(WeightsDelta, RestoresEveryBitAtAnySizeAndDensity) {
  std::mt19937 random(1);
  for (const std::size_t size : {1, 63, 64, 65, 8191, 8192, 8193, 65'535, 65'536, 65'537, 300'001}) {
    for (const std::size_t changes : {std::size_t{0}, std::size_t{1}, std::size_t{3}, size / 50, size / 8}) {
      Words base(size);
      for (std::uint16_t& word : base) word = random();
      Words next = base;
      for (std::size_t change = 0; change < changes; ++change)
        next[change == 0 ? size - 1 : random() % size] ^= 0x8000;
      std::vector<std::byte> delta(size + 64);
      const std::size_t bytes =
          encode_delta(bytes_in(base), bytes_in(next), delta).value_or(delta.size() + 1);
      ASSERT_LE(bytes, 4 * (changes + size / 50'000)) << size << " words, " << changes << " changes";
      apply_delta(std::span(delta).first(bytes), std::as_writable_bytes(std::span(base)));
      ASSERT_EQ(base, next);
    }
  }
}

TEST(WeightsDelta, IsNotMadeIfItDoesNotFit) {
  std::vector<std::byte> delta(1000);
  EXPECT_FALSE(encode_delta(bytes_in(Words(1000, 1)), bytes_in(Words(1000, 2)), delta));
}

TEST(WeightsChecksum, ChangesWithEachBitTheOrderAndTheLength) {
  Words words(203);
  std::set<std::uint64_t> sums{checksum(bytes_in(words)), checksum(bytes_in(words).first(404))};
  for (std::size_t bit = 0; bit < 16 * words.size(); ++bit) {
    words[bit / 16] = 1 << bit % 16;
    ASSERT_TRUE(sums.insert(checksum(bytes_in(words))).second) << bit;
    words[bit / 16] = 0;
  }
}

TEST(WeightsOverlap, IsFoundExactlyWhenTwoViewsShareAByte) {
  std::mt19937 random(2);
  std::vector<std::byte> memory(1000);
  int overlaps = 0;
  constexpr int kRounds = 3000;
  for (int round = 0; round < kRounds; ++round) {
    std::vector<Array> targets;
    std::set<std::int64_t> used;
    bool shared = false;
    for (const std::int64_t rows : {2, 3}) {
      const std::int64_t start = 400 + random() % 40;
      const std::int64_t step = (2 + random() % 5) * (random() % 2 == 0 ? 1 : -1);
      const Dims shape{rows, 2};
      const Dims strides{2 * step + static_cast<std::int64_t>(random() % 9) * step, step};
      targets.push_back(
          {{"t", "int16", {Format::kOpaque, 2}, shape}, {{0, 0}, shape}, {&memory[start]}, strides});
      for (std::int64_t byte = 0; byte < 4 * rows; ++byte)
        shared |= !used.insert(start + byte / 4 * strides[0] + byte / 2 % 2 * step + byte % 2).second;
    }
    overlaps += shared ? 1 : 0;
    if (shared) {
      ASSERT_THROW(check_no_overlap(targets), InvalidArgument) << round;
    } else {
      ASSERT_NO_THROW(check_no_overlap(targets)) << round;
    }
  }
  EXPECT_TRUE(overlaps > kRounds / 10 && overlaps < kRounds * 9 / 10) << overlaps;
}

}  // namespace
}  // namespace tensorway::weights
