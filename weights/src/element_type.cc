#include "tensorway/weights/element_type.h"

#include <algorithm>
#include <array>
#include <bit>

#include "simd.h"
#include "unaligned.h"

namespace tensorway::weights {
namespace {

// Each format says how its elements are stored, and converts them to and from float32. None has a branch that
// the compiler cannot turn into a select, so the loops over them are vectorised.

template <typename T>
struct Native {
  using Stored = T;
  static float widen(T value) { return static_cast<float>(value); }
  static T narrow(float value) { return value; }
};

constexpr std::uint32_t kMagnitudeBits = 0x7fff'ffff;
constexpr std::uint32_t kInfinityBits = 0x7f80'0000;
constexpr int kFloatMantissa = 23;
constexpr int kFloatBias = 127;

/// Drops the low `bits` bits, rounding to nearest and ties to even.
constexpr std::uint32_t round_off(std::uint32_t value, int bits) {
  return (value + ((1U << (bits - 1)) - 1) + ((value >> bits) & 1)) >> bits;
}

struct BFloat16 {
  using Stored = std::uint16_t;
  static float widen(Stored value) { return std::bit_cast<float>(std::uint32_t{value} << 16); }
  static Stored narrow(float value) {
    const auto bits = std::bit_cast<std::uint32_t>(value);
    return (bits & kMagnitudeBits) > kInfinityBits ? (bits >> 16) | 0x40 : round_off(bits, 16);
  }
};

enum class Specials : std::uint8_t {
  /// The highest exponent is for infinities and NaNs.
  kIeee,
  /// No infinities. The highest magnitude is NaN, and so is whatever overflows.
  kFinite,
  /// No infinities and no negative zero, whose bits are the one NaN.
  kFiniteUnsignedZero,
};

/// A format with a smaller range than float32's.
template <typename T, int Mantissa, int Bias, Specials Kind>
struct SmallFloat {
  using Stored = T;
  static constexpr int kDropped = kFloatMantissa - Mantissa;
  static constexpr int kSignShift = 32 - 8 * sizeof(T);
  static constexpr std::uint32_t kSign = 0x8000'0000U >> kSignShift;
  static constexpr std::uint32_t kTopExponent = (kSign - 1) >> Mantissa << Mantissa;
  static constexpr std::uint32_t kRebias = std::uint32_t{kFloatBias - Bias} << kFloatMantissa;

  static constexpr float power_of_two(int exponent) {
    return std::bit_cast<float>(static_cast<std::uint32_t>(kFloatBias + exponent) << kFloatMantissa);
  }

  static float widen(T value) {
    constexpr std::uint32_t kNan = kInfinityBits | 1U << (kFloatMantissa - 1);
    const std::uint32_t magnitude = value & (kSign - 1);
    const float subnormal =
        static_cast<float>(static_cast<int>(magnitude)) * power_of_two(1 - Bias - Mantissa);
    std::uint32_t bits = magnitude >> Mantissa == 0 ? std::bit_cast<std::uint32_t>(subnormal)
                                                    : (magnitude << kDropped) + kRebias;
    if constexpr (Kind == Specials::kIeee) {
      bits = magnitude >= kTopExponent ? magnitude << kDropped | kInfinityBits : bits;
    } else {
      bits = (Kind == Specials::kFinite ? magnitude == kSign - 1 : value == kSign) ? kNan : bits;
    }
    return std::bit_cast<float>(bits | (value & kSign) << kSignShift);
  }

  static T narrow(float value) {
    // The last bit of this number is worth the smallest subnormal, so adding it rounds to a multiple of that.
    constexpr float kRounder = power_of_two(1 - Bias + kDropped);
    const std::uint32_t magnitude = std::bit_cast<std::uint32_t>(value) & kMagnitudeBits;
    const std::uint32_t sign = (std::bit_cast<std::uint32_t>(value) >> kSignShift) & kSign;
    const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(std::bit_cast<float>(magnitude) + kRounder) -
                                    std::bit_cast<std::uint32_t>(kRounder);
    const std::uint32_t code =
        magnitude < kRebias + (1U << kFloatMantissa) ? subnormal : round_off(magnitude - kRebias, kDropped);
    if constexpr (Kind == Specials::kIeee) {
      constexpr std::uint32_t kNan = kTopExponent | 1U << (Mantissa - 1);
      return sign | (magnitude > kInfinityBits ? kNan : code < kTopExponent ? code : kTopExponent);
    } else if constexpr (Kind == Specials::kFinite) {
      return sign | (code < kSign ? code : kSign - 1);
    } else {
      return code >= kSign ? kSign : code == 0 ? 0 : sign | code;
    }
  }
};

using Conversion = void (*)(std::byte* to, const std::byte* from, std::size_t count);

struct FormatInfo {
  std::string_view name;
  std::uint32_t width = 0;
  Conversion to_float32 = nullptr;
  Conversion from_float32 = nullptr;
};

template <typename From, auto Convert>
void convert_all(std::byte* to, const std::byte* from, std::size_t count) {
  vectorised([&] {
    // Local copies, which the stores cannot alias.
    std::byte* const out = to;
    const std::byte* const in = from;
    for (std::size_t index = 0, end = count; index < end; ++index)
      store(out, index, Convert(load<From>(in, index)));
  });
}

template <typename F>
constexpr FormatInfo format_info(std::string_view name) {
  using Stored = typename F::Stored;
  return {name, sizeof(Stored), convert_all<Stored, F::widen>, convert_all<float, F::narrow>};
}

/// In the order of `Format`.
constexpr std::array kFormats{
    FormatInfo{},
    format_info<Native<double>>("float64"),
    format_info<Native<float>>("float32"),
    format_info<SmallFloat<std::uint16_t, 10, 15, Specials::kIeee>>("float16"),
    format_info<BFloat16>("bfloat16"),
    format_info<SmallFloat<std::uint8_t, 3, 7, Specials::kFinite>>("float8_e4m3fn"),
    format_info<SmallFloat<std::uint8_t, 2, 15, Specials::kIeee>>("float8_e5m2"),
    format_info<SmallFloat<std::uint8_t, 3, 8, Specials::kFiniteUnsignedZero>>("float8_e4m3fnuz"),
    format_info<SmallFloat<std::uint8_t, 2, 16, Specials::kFiniteUnsignedZero>>("float8_e5m2fnuz"),
};

const FormatInfo& info_of(ElementType type) { return kFormats.at(static_cast<std::size_t>(type.format)); }

}  // namespace

ElementType ElementType::named(std::string_view name, std::uint32_t width) {
  const auto* found = std::ranges::find(kFormats, name, &FormatInfo::name);
  return {found == kFormats.end() ? Format::kOpaque : static_cast<Format>(found - kFormats.begin()), width};
}

bool ElementType::valid() const {
  if (!is_float()) return width > 0 && width <= kMaxWidth;
  return static_cast<std::size_t>(format) < kFormats.size() && width == info_of(*this).width;
}

void cast(std::byte* to, ElementType to_type, const std::byte* from, ElementType from_type,
          std::size_t count) {
  if (from_type.format == Format::kFloat32) return info_of(to_type).from_float32(to, from, count);
  if (to_type.format == Format::kFloat32) return info_of(from_type).to_float32(to, from, count);
  constexpr std::size_t kBatch = 1024;
  std::array<std::byte, kBatch * sizeof(float)> floats;
  for (std::size_t done = 0; done < count; done += kBatch) {
    const std::size_t batch = std::min(kBatch, count - done);
    info_of(from_type).to_float32(floats.data(), from + done * from_type.width, batch);
    info_of(to_type).from_float32(to + done * to_type.width, floats.data(), batch);
  }
}

}  // namespace tensorway::weights
