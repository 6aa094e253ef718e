#include "pipe/limits.h"

#include <fmt/format.h>

#include <algorithm>

#include "pipe/message_format.h"

namespace tensorway::detail {

Limits Limits::of(const Config& config) {
  const Limits least;
  return {config.max_frame_bytes, config.max_buffers,
          std::max<std::uint64_t>(config.max_queued_messages, least.queued_messages),
          std::max<std::uint64_t>(config.max_queued_bytes, least.queued_bytes)};
}

Limits Limits::read(WireReader& greeting) {
  const Limits least;
  const auto limits = greeting.get<Limits>();
  if (limits.frame_bytes < least.frame_bytes || limits.buffers < least.buffers ||
      limits.queued_messages < least.queued_messages || limits.queued_bytes < least.queued_bytes) {
    throw InvalidMessage("its limits are below those that the protocol guarantees");
  }
  return limits;
}

std::uint64_t Limits::frame_for(std::size_t metadata_bytes, std::size_t buffer_count) {
  // A channel may list the buffers again, in entries of the same size but under a longer heading.
  constexpr std::size_t kHeading = 64;
  static_assert(sizeof(MessageHeader) <= kHeading);
  return kHeading + buffer_count * sizeof(BufferEntry) + metadata_bytes;
}

Error Limits::refusal(std::size_t metadata_bytes, std::size_t buffer_count, std::string_view owner) const {
  if (buffer_count > buffers) {
    return InvalidMessage(
        fmt::format("{} buffers in one message are over the limit of {} (max_buffers of {})", buffer_count,
                    buffers, owner));
  }
  return InvalidMessage(
      fmt::format("a message of {} buffers needs a frame of {} bytes, which is over the limit of {} "
                  "(max_frame_bytes of {})",
                  buffer_count, frame_for(metadata_bytes, buffer_count), frame_bytes, owner));
}

}  // namespace tensorway::detail
