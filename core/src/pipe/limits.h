#pragma once

#include <cstdint>
#include <string_view>

#include "tensorway/backend/wire.h"
#include "tensorway/config.h"

namespace tensorway::detail {

/// What one end of a pipe accepts. It travels in the greeting, so that a sender can keep to it. A plain
/// value, whose defaults are what every end accepts.
struct Limits {
  std::uint64_t frame_bytes = std::uint64_t{256} << 10;
  std::uint64_t buffers = 1;
  /// Of messages that have not been credited. These floors let a sender queue before it has heard the
  /// greeting.
  std::uint64_t queued_messages = 65'536;
  std::uint64_t queued_bytes = std::uint64_t{64} << 20;

  static Limits of(const Config& config);
  /// Throws `InvalidMessage` for limits that no end can have.
  static Limits read(WireReader& greeting);

  /// The frame that a message needs if none of its buffers is inline.
  static std::uint64_t frame_for(std::size_t metadata_bytes, std::size_t buffer_count);

  [[nodiscard]] bool admit(std::size_t metadata_bytes, std::size_t buffer_count) const {
    return buffer_count <= buffers && frame_for(metadata_bytes, buffer_count) <= frame_bytes;
  }
  /// For a message that they do not admit. `owner` is the end that has them.
  [[nodiscard]] Error refusal(std::size_t metadata_bytes, std::size_t buffer_count,
                              std::string_view owner) const;
};

}  // namespace tensorway::detail
