// Each 64-bit word is mixed with a key that depends on its position, and the product of its halves is added
// to one of four sums, as in the NH hash. The word itself is added too, since a half may be 0.

#include "tensorway/weights/checksum.h"

#include <algorithm>
#include <array>

#include "simd.h"
#include "unaligned.h"

namespace tensorway::weights {
namespace {

using Lanes = std::array<std::uint64_t, 4>;
constexpr std::uint64_t kKeyStep = 0x9e37'79b9'7f4a'7c15;

struct Sums {
  Lanes keys{0x243f'6a88'85a3'08d3, 0x1319'8a2e'0370'7344, 0xa409'3822'299f'31d0, 0x082e'fa98'ec4e'6c89};
  Lanes products{};
  Lanes words{};
};

void add_blocks(Sums& sums, const std::byte* data, std::size_t blocks) {
  for (std::size_t block = 0; block < blocks; ++block) {
    for (std::size_t lane = 0; lane < Lanes().size(); ++lane) {
      const auto word = load<std::uint64_t>(data + block * sizeof(Lanes), lane);
      const std::uint64_t keyed = word ^ sums.keys[lane];
      sums.products[lane] += (keyed & 0xffff'ffff) * (keyed >> 32);
      sums.words[lane] += word;
      sums.keys[lane] += kKeyStep;
    }
  }
}

#if defined(__x86_64__)
/// The same as `add_blocks`, which compilers vectorise with three times the multiplications.
[[gnu::target("avx2")]] void add_blocks_avx2(Sums& sums, const std::byte* data, std::size_t blocks) {
  const auto as_vector = [](Lanes& lanes) { return reinterpret_cast<__m256i*>(lanes.data()); };
  __m256i keys = _mm256_loadu_si256(as_vector(sums.keys));
  __m256i products = _mm256_loadu_si256(as_vector(sums.products));
  __m256i words = _mm256_loadu_si256(as_vector(sums.words));
  const __m256i step = _mm256_set1_epi64x(static_cast<std::int64_t>(kKeyStep));
  for (std::size_t block = 0; block < blocks; ++block) {
    const __m256i word = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(data) + block);
    const __m256i keyed = _mm256_xor_si256(word, keys);
    products = _mm256_add_epi64(products, _mm256_mul_epu32(keyed, _mm256_srli_epi64(keyed, 32)));
    words = _mm256_add_epi64(words, word);
    keys = _mm256_add_epi64(keys, step);
  }
  _mm256_storeu_si256(as_vector(sums.keys), keys);
  _mm256_storeu_si256(as_vector(sums.products), products);
  _mm256_storeu_si256(as_vector(sums.words), words);
}
#endif

std::uint64_t mix(std::uint64_t state, std::uint64_t value) {
  state = (state ^ value) * kKeyStep;
  return state ^ (state >> 29);
}

}  // namespace

std::uint64_t checksum(Bytes bytes) {
  auto* add = add_blocks;
#if defined(__x86_64__)
  if (has_avx2()) add = add_blocks_avx2;
#endif
  Sums sums;
  const std::size_t blocks = bytes.size() / sizeof(Lanes);
  add(sums, bytes.data(), blocks);
  std::array<std::byte, sizeof(Lanes)> last{};
  std::ranges::copy(bytes.subspan(blocks * sizeof(Lanes)), last.begin());
  add_blocks(sums, last.data(), 1);

  std::uint64_t result = bytes.size();
  for (const std::uint64_t sum : sums.products) result = mix(result, sum);
  for (const std::uint64_t sum : sums.words) result = mix(result, sum);
  return result;
}

}  // namespace tensorway::weights
