#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>

namespace tensorway::weights {

/// The floating-point formats that can be cast to each other. All other types are opaque bytes. The values
/// travel on the wire.
enum class Format : std::uint32_t {
  kOpaque,
  kFloat64,
  kFloat32,
  kFloat16,
  kBFloat16,
  kFloat8E4M3Fn,
  kFloat8E5M2,
  kFloat8E4M3Fnuz,
  kFloat8E5M2Fnuz,
};

struct ElementType {
  static constexpr std::uint32_t kMaxWidth = 65'536;

  Format format = Format::kOpaque;
  /// In bytes.
  std::uint32_t width = 1;

  /// For a name such as "bfloat16" or "int64".
  static ElementType named(std::string_view name, std::uint32_t width);

  /// Whether the format exists and has that width.
  [[nodiscard]] bool valid() const;
  [[nodiscard]] bool is_float() const { return format != Format::kOpaque; }
  bool operator==(const ElementType&) const = default;
};

/// Casts `count` adjacent elements from one floating-point type to another. As in torch, each goes through
/// float32 and is rounded to the nearest value, ties to even. Neither address has to be aligned.
void cast(std::byte* to, ElementType to_type, const std::byte* from, ElementType from_type,
          std::size_t count);

}  // namespace tensorway::weights
