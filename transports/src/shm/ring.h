#pragma once

#include <sys/uio.h>

#include <algorithm>
#include <cstring>

#include "shm/segment.h"
#include "tensorway/error.h"

namespace tensorway::transports {

enum class RingRole { kReader, kWriter };

/// One end of one ring. One thread at a time moves bytes; others may call `ready` and `announce_*` meanwhile.
///
/// The peer can write anything into the shared words, so our own position is kept privately, and the peer's
/// is checked each time that it is loaded.
template <RingRole Role>
class RingEnd {
 public:
  RingEnd(const Segment& segment, std::size_t ring)
      : segment_(segment),
        bytes_(segment.bytes(ring)),
        own_(kReads ? segment.control(ring).read : segment.control(ring).written),
        other_(kReads ? segment.control(ring).written : segment.control(ring).read),
        own_sleeps_(kReads ? segment.control(ring).reader_sleeps : segment.control(ring).writer_sleeps),
        other_sleeps_(kReads ? segment.control(ring).writer_sleeps : segment.control(ring).reader_sleeps) {}

  /// Whether `move` would copy a byte, or throw.
  [[nodiscard]] bool ready() const { return limit() != position_.load(std::memory_order_relaxed); }

  /// Sequentially consistent, like `publish`: either the peer sees the flag, or `ready` sees its bytes.
  void announce_sleep() {
    own_sleeps_.store(1);
    announced_ = true;
  }
  void announce_polling() {
    if (std::exchange(announced_, false)) own_sleeps_.store(0, std::memory_order_relaxed);
  }

  /// Copies out of or into the ring as far as that goes, calling `wake_peer` if the peer sleeps.
  template <typename Wake>
  std::size_t move(std::span<const iovec> pieces, Wake wake_peer) {
    const std::uint64_t start = position_.load(std::memory_order_relaxed);
    std::uint64_t at = start;
    std::uint64_t published = start;
    for (const iovec& piece : pieces) {
      std::span<std::byte> rest(static_cast<std::byte*>(piece.iov_base), piece.iov_len);
      while (!rest.empty() && (at < known_limit_ || refresh(at))) {
        const std::size_t offset = at & (bytes_.size() - 1);
        const std::size_t size =
            std::min({rest.size(), bytes_.size() - offset, known_limit_ - at, kPublishBytes});
        std::memcpy(kReads ? rest.data() : &bytes_[offset], kReads ? &bytes_[offset] : rest.data(), size);
        rest = rest.subspan(size);
        at += size;
        if (at - published >= kPublishBytes) publish(published = at, wake_peer);
      }
      if (!rest.empty()) break;
    }
    if (at != published) publish(at, wake_peer);
    return at - start;
  }

 private:
  static constexpr bool kReads = Role == RingRole::kReader;
  /// Progress is published this often, so that both ends copy at the same time.
  static constexpr std::size_t kPublishBytes = std::size_t{16} << 10;

  [[nodiscard]] std::uint64_t limit() const { return other_.load() + (kReads ? 0 : bytes_.size()); }

  bool refresh(std::uint64_t at) {
    const std::uint64_t fresh = limit();
    if (fresh - at > bytes_.size()) throw InvalidMessage("its position in the shared ring is impossible");
    known_limit_ = fresh;
    if (kReads) segment_.note_acquire();
    return at < fresh;
  }

  template <typename Wake>
  void publish(std::uint64_t at, Wake& wake_peer) {
    position_.store(at, std::memory_order_relaxed);
    if (!kReads) segment_.note_release();
    own_.store(at);
    if (other_sleeps_.load() != 0 && other_sleeps_.exchange(0) != 0) wake_peer();
  }

  const Segment& segment_;
  const std::span<std::byte> bytes_;
  std::atomic<std::uint64_t>& own_;
  std::atomic<std::uint64_t>& other_;
  std::atomic<std::uint32_t>& own_sleeps_;
  std::atomic<std::uint32_t>& other_sleeps_;
  std::atomic<std::uint64_t> position_ = 0;
  /// The last value of `limit()`. Loading the peer's position anew costs a cache miss.
  std::uint64_t known_limit_ = 0;
  bool announced_ = false;
};

}  // namespace tensorway::transports
