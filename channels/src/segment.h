#pragma once

#include <memory>

#include "tensorway/backend/channel.h"

namespace tensorway::channels {

/// Precedes each piece of a transfer on a `StreamChannel`'s connection.
struct SegmentHeader {
  /// All but data are empty, and end a transfer.
  enum class Kind : std::uint32_t { kData = 1, kComplete = 2, kRevoked = 3, kDiscarded = 4 };

  /// What it takes of the window, if it is sent before its transfer has been asked for.
  static constexpr std::size_t kLeastCost = 256;
  [[nodiscard]] std::size_t cost() const { return kLeastCost + size; }

  TransferId id;
  std::uint32_t size;
  Kind kind;
};

/// Segments that came before their memory, and had to be read because others were behind them. Owned by the
/// progress lock.
class SegmentsAside {
 public:
  struct Segment {
    SegmentHeader header;
    std::shared_ptr<std::byte> bytes;
  };

  explicit SegmentsAside(std::size_t window) : room_(window) {}

  /// Gives the memory for its bytes.
  const std::shared_ptr<std::byte>& add(const SegmentHeader& header) {
    if (header.cost() > room_) throw InvalidMessage("it sends bytes that were not asked for");
    room_ -= header.cost();
    std::shared_ptr<std::byte> bytes(static_cast<std::byte*>(::operator new(header.size)),
                                     [](std::byte* block) { ::operator delete(block); });
    return segments_[header.id].emplace_back(Segment{header, std::move(bytes)}).bytes;
  }

  detail::Vector<Segment> take(TransferId id) {
    const auto node = segments_.extract(id);
    if (node.empty()) return {};
    for (const Segment& segment : node.mapped()) room_ += segment.header.cost();
    return std::move(node.mapped());
  }

 private:
  std::size_t room_;
  detail::Map<TransferId, detail::Vector<Segment>> segments_;
};

}  // namespace tensorway::channels
