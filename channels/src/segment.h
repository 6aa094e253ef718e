#pragma once

#include <memory>

#include "cursor.h"
#include "tensorway/backend/transfer_table.h"

namespace tensorway::channels {

/// Precedes each segment of a transfer on a `StreamChannel`'s connection.
struct SegmentHeader {
  /// The last two are end markers, which have no bytes.
  enum class Kind : std::uint32_t { kData = 1, kComplete = 2, kRevoked = 3 };

  TransferId id;
  std::uint32_t size;
  Kind kind;
};

/// Moves one segment at a time, in one direction of a connection. Owned by the progress lock, and by a step
/// from `claim_step` to `end_step`.
class SegmentMover {
 public:
  explicit SegmentMover(bool writes) : writes_(writes) {}

  [[nodiscard]] bool idle() const { return !in_step_ && rest_.empty(); }
  [[nodiscard]] const SegmentHeader& header() const { return header_; }

  /// `payload` is the memory of `transfer`, or the channel's own if that is null.
  void start(const SegmentHeader& header, std::span<const iovec> payload,
             std::shared_ptr<TransferState> transfer) {
    header_ = header;
    transfer_ = std::move(transfer);
    pieces_.assign(writes_ ? 1 : 0, piece_of(bytes_of(header_)));
    pieces_.insert(pieces_.end(), payload.begin(), payload.end());
    rest_ = pieces_;
  }

  /// Returns whether the caller should post a step.
  bool claim_step() { return !idle() && !blocked && !std::exchange(in_step_, true); }

  /// Without the lock. Moves as many bytes as the connection allows, and returns their number.
  std::size_t move_bytes(Engine& engine, Connection& connection) {
    if (transfer_) {
      // Only now, since the transfer may have ended while the step was queued.
      const Engine::Lock lock(engine);
      copying_ = transfer_->live();
      if (copying_) transfer_->begin_copy();
    }
    if (transfer_ && !copying_ && !scratch_) {
      // The user has the memory back, but the stream needs the segment whole: pad it, or drop its rest.
      scratch_ = std::make_unique<std::byte[]>(header_.size);
      for (iovec& piece : std::span(pieces_).subspan(writes_ ? 1 : 0)) piece.iov_base = scratch_.get();
    }
    std::size_t total = 0;
    for (std::size_t moved = 1; moved > 0 && !rest_.empty(); consume(rest_, moved))
      total += moved = writes_ ? connection.write(rest_) : connection.read(rest_);
    if (rest_.empty()) scratch_.reset();
    return total;
  }

  void end_step() {
    in_step_ = false;
    blocked = !rest_.empty();
    if (std::exchange(copying_, false)) transfer_->end_copy();
  }

  /// The connection has to report readiness before more can move.
  bool blocked = false;

 private:
  const bool writes_;
  SegmentHeader header_{};
  std::shared_ptr<TransferState> transfer_;
  detail::Vector<iovec> pieces_;
  std::span<iovec> rest_;
  std::unique_ptr<std::byte[]> scratch_;
  bool in_step_ = false;
  bool copying_ = false;
};

}  // namespace tensorway::channels
