#pragma once

#include "pipe/message_format.h"

namespace tensorway::detail {

/// What one end of a pipe accepts. It travels in the greeting, so that a sender can keep to it. A plain
/// value, whose defaults are what every end accepts.
struct Limits {
  std::uint64_t frame_bytes = std::uint64_t{256} << 10;
  std::uint64_t buffers = 1;
  /// Of messages that have not been credited. These floors let a sender queue before it has read the
  /// greeting.
  std::uint64_t queued_messages = 65'536;
  std::uint64_t queued_bytes = std::uint64_t{64} << 20;

  static Limits of(const Config& config);
  /// Throws `InvalidMessage` for limits that no end can have.
  static Limits read(WireReader& greeting);

  /// The bytes of frame that a message needs if none of its buffers is inline.
  static std::uint64_t frame_for(std::size_t metadata_bytes, std::size_t buffer_count) {
    // A channel may list the buffers again, in entries of the same size but under a longer header.
    constexpr std::size_t kLongestHeader = 64;
    static_assert(sizeof(MessageHeader) <= kLongestHeader);
    return kLongestHeader + buffer_count * sizeof(BufferEntry) + metadata_bytes;
  }

  /// The error for a message that is over these limits. `owner` names the end that has them.
  [[nodiscard]] Failure check(std::size_t metadata_bytes, std::size_t buffer_count,
                              std::string_view owner) const {
    if (buffer_count <= buffers && frame_for(metadata_bytes, buffer_count) <= frame_bytes)
      return std::nullopt;
    return refusal(metadata_bytes, buffer_count, owner);
  }
  [[nodiscard]] Error refusal(std::size_t metadata_bytes, std::size_t buffer_count,
                              std::string_view owner) const;
};

}  // namespace tensorway::detail
