#include "pipe/limits.h"

#include <fmt/format.h>

#include <algorithm>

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

void Envelope::check() const {
  if (metadata.size() > kMaxMetadataBytes) {
    throw InvalidMessage(fmt::format("metadata of {} bytes is over the limit of {}; send it as a buffer",
                                     metadata.size(), kMaxMetadataBytes));
  }
  std::uint64_t total = 0;
  for (std::size_t i = 0; i < buffers.size(); ++i) {
    const Buffer& buffer = buffers[i];
    if (buffer.data == nullptr && buffer.size > 0)
      throw InvalidArgument(fmt::format("buffer {} has {} bytes but no memory", i, buffer.size));
    if (std::max(buffer.device.type, buffer.target.value_or(buffer.device).type) > DeviceType::kCuda)
      throw InvalidArgument(fmt::format("buffer {} has an unknown type of device", i));
    if (buffer.size > kMaxMessageBytes - total) throw InvalidMessage("a message is over the limit of 64 TiB");
    total += buffer.size;
  }
}

void Envelope::check_limits(const Config& config) const {
  check();
  if (const Failure over = Limits::of(config).check(metadata.size(), buffers.size(), "this end"))
    over->raise();
}

}  // namespace tensorway::detail
