#pragma once

#include <c10/util/ArrayRef.h>
#include <c10/util/DimVector.h>

#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>
#include <type_traits>

#include "tensorway/error.h"

namespace tensorway::rpc::wire {

inline void require(bool condition, const char* fault) {
  if (!condition) throw InvalidMessage(std::string("malformed message: ") + fault);
}

/// Appends values in the host's byte order.
class Writer {
 public:
  explicit Writer(std::string& out) : out_(out) {}

  template <typename T>
  void put(T value) {
    static_assert(std::is_arithmetic_v<T> || std::is_enum_v<T>);
    out_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void put_count(std::size_t count) { put<std::uint64_t>(count); }

  void put_text(std::string_view text) {
    put_count(text.size());
    out_.append(text);
  }

  void put_ints(c10::IntArrayRef values) {
    put_count(values.size());
    for (const std::int64_t value : values) put(value);
  }

 private:
  std::string& out_;
};

/// Reads what a `Writer` wrote. Throws `InvalidMessage` rather than read past the end.
class Reader {
 public:
  explicit Reader(std::string_view in) : in_(in) {}

  template <typename T>
  T get() {
    if constexpr (std::is_same_v<T, bool>) {
      return get<std::uint8_t>() != 0;
    } else {
      T value;
      std::memcpy(&value, take(sizeof value).data(), sizeof value);
      return value;
    }
  }

  /// An enumerator below `end`.
  template <typename Enum>
  Enum get_below(Enum end) {
    static_assert(sizeof(Enum) == 1);
    const auto value = get<std::uint8_t>();
    require(value < static_cast<std::uint8_t>(end), "it holds an unknown type, layout or format");
    return static_cast<Enum>(value);
  }

  /// Every item takes at least a byte, so a count cannot make the reader allocate out of proportion.
  std::size_t get_count() {
    const auto count = get<std::uint64_t>();
    require(count <= in_.size(), "it is cut short");
    return count;
  }

  std::string_view get_text() { return take(get_count()); }

  c10::DimVector get_ints() {
    c10::DimVector values(get_count());
    for (std::int64_t& value : values) value = get<std::int64_t>();
    return values;
  }

  [[nodiscard]] bool at_end() const { return in_.empty(); }
  void expect_end() const { require(in_.empty(), "it has bytes left over"); }

 private:
  std::string_view take(std::size_t size) {
    require(size <= in_.size(), "it is cut short");
    const std::string_view taken = in_.substr(0, size);
    in_.remove_prefix(size);
    return taken;
  }

  std::string_view in_;
};

}  // namespace tensorway::rpc::wire
