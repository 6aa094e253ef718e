#pragma once

#include <unistd.h>

#include <charconv>
#include <chrono>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <string>

namespace standin {

using Clock = std::chrono::steady_clock;

/// For what the real library leaves undefined.
[[noreturn]] inline void fatal(const std::string& what) {
  std::fprintf(stderr, "stand-in, process %d: %s\n", getpid(), what.c_str());
  std::abort();
}

inline std::uint64_t setting(const char* name, std::uint64_t value) {
  const char* text = std::getenv(name);
  if (text == nullptr) return value;
  const char* end = text + std::strlen(text);
  const auto parsed = std::from_chars(text, end, value);
  if (parsed.ec != std::errc() || parsed.ptr != end) {
    fatal(std::string(name) + " must be a whole number, not '" + text + "'");
  }
  return value;
}

/// The choices of one stream or communicator, which depend only on STANDIN_SEED and on its `number`.
class Dice {
 public:
  explicit Dice(std::uint64_t number) : state_(seed() * 1000003 + number) { below(1); }

  std::uint64_t below(std::uint64_t bound) {
    state_ = (state_ ^ (state_ >> 29)) * 6364136223846793005U + 1442695040888963407U;
    return (state_ >> 32) % bound;
  }

  /// Mostly short, so that tests stay quick; now and then long enough for anything to overtake.
  std::chrono::microseconds delay() {
    static const std::uint64_t longest = setting("STANDIN_DELAY_US", 2000);
    const std::uint64_t limit = below(16) == 0 ? longest : longest / 16;
    return std::chrono::microseconds(limit / 4 + below(limit - limit / 4 + 1));
  }

 private:
  static std::uint64_t seed() {
    static const std::uint64_t value = setting("STANDIN_SEED", 1);
    return value;
  }

  std::uint64_t state_;
};

}  // namespace standin
