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
  std::uint16_t reserved = 0;
};

struct BufferEntry {
  std::uint64_t size;
  Device source;
  Device target;
  /// Set for every empty buffer too.
  std::uint32_t is_inline;
};

/// What messages take up at the receiver until they are dispatched. A credit frame returns one per `Traffic`.
struct CreditUse {
  std::uint64_t messages = 0;
  /// Of whole frames.
  std::uint64_t bytes = 0;
  std::uint64_t inline_bytes = 0;

  void operator+=(const CreditUse& more) {
    messages += more.messages;
    bytes += more.bytes;
    inline_bytes += more.inline_bytes;
  }
  void operator-=(const CreditUse& less) {
    messages -= less.messages;
    bytes -= less.bytes;
    inline_bytes -= less.inline_bytes;
  }
  [[nodiscard]] bool within(const CreditUse& limit) const {
    return messages <= limit.messages && bytes <= limit.bytes && inline_bytes <= limit.inline_bytes;
  }
};

/// Inline bytes per kind of traffic that a sender may have uncredited. Beyond it, small buffers wait at the
/// sender and go through a channel like large ones.
inline constexpr std::uint64_t kInlineCredit = std::uint64_t{4} << 20;

inline constexpr std::uint64_t kMaxMessageBytes = std::uint64_t{1} << 46;

/// The buffers of one message that travel together, through one channel.
struct MessageTransfer {
  Device source;
  Device target;
  TransferId id = 0;
  Vector<Range> ranges;
  /// Whether it has been given to a channel, or was cancelled or discarded instead.
  bool handed_over = false;
};

/// The element of `transfers` for a pair of devices, added if there is none.
template <typename Transfer>
Transfer& transfer_for(Vector<Transfer>& transfers, Device source, Device target) {
  for (Transfer& transfer : transfers) {
    if (transfer.source == source && transfer.target == target) return transfer;
  }
  Transfer& added = transfers.emplace_back();
  added.source = source;
  added.target = target;
  return added;
}

}  // namespace tensorway::detail
