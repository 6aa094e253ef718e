#pragma once

#include <cstdint>
#include <random>
#include <utility>
#include <vector>

namespace tensorway::conformance {

/// The standard fixes the engine's output but not that of its distributions or of `std::shuffle`, and both
/// ends must draw the same numbers whichever library they were built with.
class Random {
 public:
  explicit Random(std::uint64_t seed) : engine_(seed) {}

  std::size_t below(std::size_t limit) { return engine_() % limit; }

  /// Under 2^`bits`, with every order of magnitude as likely as any other.
  std::size_t size(std::size_t bits) { return below(std::size_t{1} << below(bits + 1)); }

  /// The numbers under `count`, shuffled.
  std::vector<std::size_t> order(std::size_t count) {
    std::vector<std::size_t> result;
    for (std::size_t i = 0; i < count; ++i) {
      result.push_back(i);
      std::swap(result[i], result[below(i + 1)]);
    }
    return result;
  }

 private:
  std::mt19937_64 engine_;
};

}  // namespace tensorway::conformance
