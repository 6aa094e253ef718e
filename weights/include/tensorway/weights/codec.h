#pragma once

#include <string>
#include <tuple>
#include <vector>

#include "tensorway/backend/wire.h"

// Serialises numbers and structs without padding as their bytes, strings and vectors with a 32-bit count, and
// any other struct as the members that its `fields` lists.

namespace tensorway::weights {

template <typename T>
void write_value(WireWriter& out, const T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    out.put_text(value);
  } else if constexpr (requires { T::fields(value); }) {
    std::apply([&](const auto&... field) { (write_value(out, field), ...); }, T::fields(value));
  } else if constexpr (requires { value.size(); }) {
    out.put(static_cast<std::uint32_t>(value.size()));
    for (const auto& item : value) write_value(out, item);
  } else if constexpr (!std::is_empty_v<T>) {
    out.put(value);
  }
}

template <typename T>
void read_value(WireReader& in, T& value) {
  if constexpr (std::is_same_v<T, std::string>) {
    value = in.get_text();
  } else if constexpr (requires { T::fields(value); }) {
    std::apply([&](auto&... field) { (read_value(in, field), ...); }, T::fields(value));
  } else if constexpr (requires { value.size(); }) {
    // The count reserves nothing, so a false one ends at the end of the input.
    for (auto count = in.get<std::uint32_t>(); count > 0; --count) read_value(in, value.emplace_back());
  } else if constexpr (!std::is_empty_v<T>) {
    value = in.get<T>();
  }
}

template <typename T>
std::string encode(const T& value) {
  WireWriter out;
  write_value(out, value);
  return std::string(chars_of(out.bytes()));
}

/// Throws `InvalidMessage` unless `bytes` is exactly one value. The caller checks what the numbers mean.
template <typename T>
T decode(Bytes bytes) {
  WireReader in(bytes);
  T value{};
  read_value(in, value);
  if (!in.rest().empty()) throw InvalidMessage("a message about weights is longer than its contents");
  return value;
}

}  // namespace tensorway::weights
