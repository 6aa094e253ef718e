#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "tensorway/backend/process.h"

namespace tensorway::transports {

/// The shared words of one direction. Each has a cache line, and its prefetched neighbour, to itself.
struct RingControl {
  /// Total bytes so far.
  alignas(128) std::atomic<std::uint64_t> written;
  alignas(128) std::atomic<std::uint64_t> read;
  /// Set by an end that no longer polls; the other clears it and wakes it through the socket.
  alignas(128) std::atomic<std::uint32_t> reader_sleeps;
  alignas(128) std::atomic<std::uint32_t> writer_sleeps;
};

/// Sealed shared memory with two rings of bytes, one for each direction.
class Segment {
 public:
  /// Makes the memory. `ring_bytes` is a power of two. Throws `PeerLost`, as the constructor does.
  static Fd create(std::size_t ring_bytes);

  /// Maps it, after checking that the peer cannot shrink it under us.
  explicit Segment(const Fd& memory);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] RingControl& control(std::size_t ring) const {
    return reinterpret_cast<RingControl*>(mapping_)[ring];
  }
  [[nodiscard]] std::span<std::byte> bytes(std::size_t ring) const {
    return {mapping_ + kControlBytes + ring * ring_bytes_, ring_bytes_};
  }

  /// ThreadSanitizer does not see that two mappings in one process are the same memory. These tell it the
  /// order that the rings give, through an atomic that all mappings share. They do nothing in other builds.
#ifdef __SANITIZE_THREAD__
  void note_release() const { ++sync_words[inode_ % sync_words.size()]; }
  void note_acquire() const { (void)sync_words[inode_ % sync_words.size()].load(); }
  static inline std::array<std::atomic<int>, 256> sync_words;
#else
  void note_release() const {}
  void note_acquire() const {}
#endif

 private:
  static constexpr std::size_t kControlBytes = 4096;
  static_assert(2 * sizeof(RingControl) <= kControlBytes && std::atomic<std::uint64_t>::is_always_lock_free);

  std::uint64_t inode_ = 0;
  const std::uint32_t generation_ = fork_generation();
  std::byte* mapping_ = nullptr;
  std::size_t ring_bytes_ = 0;
};

}  // namespace tensorway::transports
