#pragma once

#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace tensorway::fuzz {

/// What one run of a fuzzer works on. A broken promise aborts the process.
struct Target {
  /// Valid inputs, from which mutation starts.
  std::vector<std::string> (*seeds)();
  /// Returns whether the input got a message or value all the way through.
  bool (*run)(std::string_view input);
  /// The number of inputs that take a second or so.
  int short_run;
};

inline std::map<std::string_view, Target>& targets() {
  static std::map<std::string_view, Target> all;
  return all;
}

/// Adds a target to the program, when defined at namespace scope.
struct Registration {
  Registration(std::string_view name, Target target) { targets().emplace(name, target); }
};

inline void check(bool holds, const char* promise) {
  if (holds) return;
  std::fprintf(stderr, "broken promise: %s\n", promise);
  std::abort();
}

/// Removes a number from the front of `input`. What is missing counts as zeros.
template <typename T>
T take(std::string_view& input) {
  T value{};
  input.remove_prefix(input.copy(reinterpret_cast<char*>(&value), sizeof value));
  return value;
}

template <typename T>
std::string encode(T value) {
  return {reinterpret_cast<const char*>(&value), sizeof value};
}
inline std::string u8(std::uint8_t value) { return encode(value); }
inline std::string u16(std::uint16_t value) { return encode(value); }
inline std::string u32(std::uint32_t value) { return encode(value); }
inline std::string u64(std::uint64_t value) { return encode(value); }
inline std::string text(std::string_view value) { return u32(value.size()).append(value); }

/// Parts of an input are separated, not counted, so that a mutation of one leaves the others whole.
inline constexpr std::string_view kSeparator = "\xa5\x5a";

/// Removes the next part from the front of `input`.
inline std::string_view take_part(std::string_view& input) {
  const std::string_view part = input.substr(0, input.find(kSeparator));
  input.remove_prefix(std::min(input.size(), part.size() + kSeparator.size()));
  return part;
}

}  // namespace tensorway::fuzz
