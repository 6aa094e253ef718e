#pragma once

#include <cstdint>

#include "tensorway/detail/pipe_end.h"

namespace tensorway::detail {

// A message frame is a `MessageHeader`, a `BufferEntry` per buffer, the metadata, and the inline buffers.
//
// The other buffers go through channels: one transfer per pair of devices. Both ends number the transfers
// alike, counting up in the order in which each pair first appears.

struct MessageHeader {
  std::uint32_t metadata_bytes;
  std::uint32_t buffer_count;
  Lane lane;
  Traffic traffic;
  /// The sender is nearing its cap, so the credit for this message must not be saved up.
  std::uint8_t credit_at_once;
  std::uint16_t reserved;
};

struct BufferEntry {
  std::uint64_t size;
  Device source;
  Device target;
  /// Set for every empty buffer too.
  std::uint32_t is_inline;
};

/// What some messages take up at the receiver until they are dispatched; the body of a credit frame.
struct Charge {
  std::uint64_t messages = 0;
  /// Of whole frames.
  std::uint64_t bytes = 0;
  std::uint64_t inline_bytes = 0;

  void operator+=(const Charge& more) {
    messages += more.messages;
    bytes += more.bytes;
    inline_bytes += more.inline_bytes;
  }
  void operator-=(const Charge& less) {
    messages -= less.messages;
    bytes -= less.bytes;
    inline_bytes -= less.inline_bytes;
  }
  [[nodiscard]] bool within(const Charge& limit) const {
    return messages <= limit.messages && bytes <= limit.bytes && inline_bytes <= limit.inline_bytes;
  }
};

/// Inline bytes per kind of traffic that a sender may have uncredited. Beyond it, small buffers wait at the
/// sender and go through a channel like large ones.
inline constexpr std::uint64_t kInlineCredit = std::uint64_t{4} << 20;

inline constexpr std::uint64_t kMaxMessageBytes = std::uint64_t{1} << 46;

/// The buffers of one message that travel together.
struct TransferGroup {
  Device source;
  Device target;
  Vector<Range> ranges;
};

/// The element of `groups` for a pair of devices, added if there is none.
template <typename Group>
Group& group_for(Vector<Group>& groups, Device source, Device target) {
  for (Group& group : groups) {
    if (group.source == source && group.target == target) return group;
  }
  Group& added = groups.emplace_back();
  added.source = source;
  added.target = target;
  return added;
}

}  // namespace tensorway::detail
