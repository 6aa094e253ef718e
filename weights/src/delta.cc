#include "tensorway/weights/delta.h"

#include <algorithm>
#include <array>

#include "simd.h"
#include "unaligned.h"

namespace tensorway::weights {
namespace {

using Word = std::uint16_t;

struct DeltaEntry {
  Word skip;
  Word value;
};

constexpr std::size_t kMaxSkip = 0xffff;
/// A bit for each word of a block says whether it has changed.
using Mask = std::uint64_t;
constexpr std::size_t kBlockWords = 64;
/// Blocks are compared in batches, apart from the writing of entries, whose branches cannot be predicted.
constexpr std::size_t kBatchBlocks = 128;
using Masks = std::array<Mask, kBatchBlocks>;

Mask compare_words(const std::byte* base, const std::byte* next, std::size_t words) {
  Mask changed = 0;
  for (std::size_t word = 0; word < words; ++word)
    changed |= Mask{load<Word>(base, word) != load<Word>(next, word)} << word;
  return changed;
}

#if defined(__x86_64__)
[[gnu::target("avx2")]] void compare_blocks_avx2(const std::byte* base, const std::byte* next,
                                                 std::size_t blocks, Masks& masks) {
  const auto* left = reinterpret_cast<const __m256i*>(base);
  const auto* right = reinterpret_cast<const __m256i*>(next);
  for (std::size_t block = 0; block < blocks; ++block) {
    Mask equal = 0;
    for (int half = 0; half < 2; ++half, left += 2, right += 2) {
      const __m256i low = _mm256_cmpeq_epi16(_mm256_loadu_si256(left), _mm256_loadu_si256(right));
      const __m256i high = _mm256_cmpeq_epi16(_mm256_loadu_si256(left + 1), _mm256_loadu_si256(right + 1));
      // Packing works within each 128-bit lane, and the permutation restores the order.
      const __m256i bytes = _mm256_permute4x64_epi64(_mm256_packs_epi16(low, high), 0b11'01'10'00);
      equal |= Mask{static_cast<std::uint32_t>(_mm256_movemask_epi8(bytes))} << (32 * half);
    }
    masks[block] = ~equal;
  }
}
#endif

/// Compares up to a batch of words.
Masks compare_batch(const std::byte* base, const std::byte* next, std::size_t words) {
  Masks masks{};
  std::size_t block = 0;
#if defined(__x86_64__)
  if (has_avx2()) compare_blocks_avx2(base, next, block = words / kBlockWords, masks);
#endif
  for (; block * kBlockWords < words; ++block) {
    const std::size_t first = block * kBlockWords;
    masks[block] = compare_words(base + first * sizeof(Word), next + first * sizeof(Word),
                                 std::min(kBlockWords, words - first));
  }
  return masks;
}

}  // namespace

std::optional<std::size_t> encode_delta(Bytes base, Bytes next, std::span<std::byte> delta) {
  constexpr std::size_t kBatchWords = kBatchBlocks * kBlockWords;
  const std::size_t words = next.size() / sizeof(Word);
  const std::size_t capacity = delta.size() / sizeof(DeltaEntry);
  std::size_t entries = 0;
  // The word after that of the last entry.
  std::size_t position = 0;
  const auto add_entry = [&](std::size_t word) {
    store(delta.data(), entries++,
          DeltaEntry{static_cast<Word>(word - position), load<Word>(next.data(), word)});
    position = word + 1;
  };
  for (std::size_t first = 0; first < words; first += kBatchWords) {
    const std::size_t end = std::min(words, first + kBatchWords);
    const Masks masks =
        compare_batch(base.data() + first * sizeof(Word), next.data() + first * sizeof(Word), end - first);
    // An entry for an unchanged word bridges a gap that would grow too long in this batch.
    const bool bridges = end - position > kMaxSkip;
    std::size_t changes = bridges ? 1 : 0;
    vectorised([&] {
      for (const Mask mask : masks) changes += std::popcount(mask);
    });
    // The data so far may take its share of the capacity, and an eighth more.
    if (entries + changes > std::min(capacity, capacity * end / words + capacity / 8)) return std::nullopt;
    if (bridges) add_entry(first - 1);
    for (std::size_t block = 0; block < kBatchBlocks; ++block) {
      for (Mask mask = masks[block]; mask != 0; mask &= mask - 1)
        add_entry(first + block * kBlockWords + std::countr_zero(mask));
    }
  }
  return entries * sizeof(DeltaEntry);
}

void apply_delta(Bytes delta, std::span<std::byte> data) {
  if (delta.size() % sizeof(DeltaEntry) != 0) throw InvalidMessage("a delta ends within an entry");
  // The stores are too irregular for the CPU's own prefetcher.
  constexpr std::size_t kPrefetchBytes = 2048;
  std::size_t position = 0;
  for (std::size_t index = 0; index < delta.size() / sizeof(DeltaEntry); ++index) {
    const auto entry = load<DeltaEntry>(delta.data(), index);
    position += entry.skip;
    if (position >= data.size() / sizeof(Word)) throw InvalidMessage("a delta is longer than its chunk");
    __builtin_prefetch(data.data() + std::min(position * sizeof(Word) + kPrefetchBytes, data.size()), 1);
    store(data.data(), position++, entry.value);
  }
}

}  // namespace tensorway::weights
