#pragma once

#include "segment.h"

// Early segments are those that leave before the receiver has asked for their transfer, which saves a round
// trip. Both ends charge them to a window of the same size. Both classes are owned by the progress lock.
namespace tensorway::channels {

/// Bytes of the window that a segment takes beyond its size, so that their number is bounded too.
inline constexpr std::size_t kEarlyOverhead = 256;

/// The sender's side. Transfers go one after the other, the order in which most receivers ask for them.
class EarlySender {
 public:
  explicit EarlySender(std::size_t window) : room_(window) {}

  void add(TransferId id) { sending_.emplace(id, 0); }

  /// The most bytes that the next early segment may have, which is for `next`. Zero if none may leave.
  [[nodiscard]] std::size_t allowance() const {
    return sending_.empty() || room_ <= kEarlyOverhead ? 0 : std::min(kStepBytes, room_ - kEarlyOverhead);
  }
  [[nodiscard]] TransferId next() const { return sending_.begin()->first; }

  void charge(const SegmentHeader& header) {
    room_ -= kEarlyOverhead + header.size;
    sending_[header.id] += kEarlyOverhead + header.size;
    if (header.kind != SegmentHeader::Kind::kData) sent_.insert(sending_.extract(header.id));
  }

  /// Once the receiver has answered, it has a place for the transfer's segments.
  void refund(TransferId id) { room_ += (sending_.contains(id) ? sending_ : sent_).extract(id).mapped(); }

 private:
  /// Bytes that this end may still send before the receiver has asked for them.
  std::size_t room_;
  /// Bytes charged to each unanswered transfer: those with more to send, and those that have left in full.
  detail::Map<TransferId, std::size_t> sending_;
  detail::Map<TransferId, std::size_t> sent_;
};

/// The receiver's side. Holds the early segments that had to be read because wanted ones were behind them.
class EarlySegments {
 public:
  struct Segment {
    SegmentHeader header;
    std::unique_ptr<std::byte[]> bytes;
  };

  explicit EarlySegments(std::size_t window) : room_(window) {}

  /// Gives the memory for the segment's bytes.
  iovec add(const SegmentHeader& header) {
    if (kEarlyOverhead + header.size > room_) throw InvalidMessage("it sends bytes that were not asked for");
    room_ -= kEarlyOverhead + header.size;
    Segment segment{header, std::make_unique_for_overwrite<std::byte[]>(header.size)};
    return {segments_[header.id].emplace_back(std::move(segment)).bytes.get(), header.size};
  }

  detail::Vector<Segment> take(TransferId id) {
    const auto node = segments_.extract(id);
    if (node.empty()) return {};
    for (const Segment& segment : node.mapped()) room_ += kEarlyOverhead + segment.header.size;
    return std::move(node.mapped());
  }

 private:
  std::size_t room_;
  detail::Map<TransferId, detail::Vector<Segment>> segments_;
};

}  // namespace tensorway::channels
