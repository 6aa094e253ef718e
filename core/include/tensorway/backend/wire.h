#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>

#include "tensorway/detail/pool.h"
#include "tensorway/error.h"

namespace tensorway {

static_assert(std::endian::native == std::endian::little,
              "the wire format is the little-endian memory layout");

using Bytes = std::span<const std::byte>;

/// A type without padding, so that sending its bytes leaks nothing.
template <typename T>
concept WireValue = std::has_unique_object_representations_v<T>;

template <WireValue T>
Bytes bytes_of(const T& value) {
  return std::as_bytes(std::span(&value, 1));
}

inline std::string_view chars_of(Bytes bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

class WireWriter {
 public:
  template <WireValue T>
  WireWriter& put(const T& value) {
    return append(bytes_of(value));
  }

  WireWriter& put_text(std::string_view text) {
    return put(static_cast<std::uint32_t>(text.size())).append(std::as_bytes(std::span(text)));
  }

  WireWriter& append(Bytes more) {
    const std::size_t size = bytes_.size();
    bytes_.resize(size + more.size());
    if (!more.empty()) std::memcpy(bytes_.data() + size, more.data(), more.size());
    return *this;
  }

  [[nodiscard]] Bytes bytes() const { return bytes_; }

 private:
  detail::Vector<std::byte> bytes_;
};

/// Reads what a peer sent. Throws `InvalidMessage` instead of reading past the end.
class WireReader {
 public:
  explicit WireReader(Bytes bytes) : rest_(bytes) {}

  Bytes take(std::size_t size) {
    if (size > rest_.size()) throw InvalidMessage("a frame is shorter than its contents");
    const Bytes taken = rest_.first(size);
    rest_ = rest_.subspan(size);
    return taken;
  }

  template <WireValue T>
  T get() {
    static_assert(!std::is_same_v<T, bool>, "most bytes are no valid bool");
    T value;
    std::memcpy(&value, take(sizeof value).data(), sizeof value);
    return value;
  }

  std::string get_text() { return std::string(chars_of(take(get<std::uint32_t>()))); }

  [[nodiscard]] Bytes rest() const { return rest_; }

 private:
  Bytes rest_;
};

}  // namespace tensorway
