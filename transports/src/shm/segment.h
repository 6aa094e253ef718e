#pragma once

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>
#endif

#include <atomic>
#include <cstdint>
#include <span>

#include "tensorway/backend/process.h"

namespace tensorway::transports {

/// The shared words of one direction. Each has a cache line, and its prefetched neighbour, to itself.
struct RingControl {
  /// Totals of bytes.
  alignas(128) std::atomic<std::uint64_t> written;
  alignas(128) std::atomic<std::uint64_t> read;
  /// Set by an end that no longer polls; the other clears it and rings the doorbell.
  alignas(128) std::atomic<std::uint32_t> reader_sleeps;
  alignas(128) std::atomic<std::uint32_t> writer_sleeps;
};

/// Sealed shared memory with two rings of bytes, one for each direction. The dialler writes into ring 0.
class Segment {
 public:
  /// Makes the memory. `ring_bytes` is a power of two. Throws `PeerLost`, as the constructor does.
  static Fd create(std::size_t ring_bytes);

  /// Maps it, after checking that the peer cannot shrink it under us.
  explicit Segment(const Fd& memory);
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;
  ~Segment();

  [[nodiscard]] RingControl& control(std::size_t ring) const;
  [[nodiscard]] std::span<std::byte> bytes(std::size_t ring) const;

  /// ThreadSanitizer does not see that two mappings in one process are the same memory, so it is told about
  /// the ordering that the rings give. Nothing in other builds.
#ifdef __SANITIZE_THREAD__
  void note_release() const { __tsan_release(tag()); }
  void note_acquire() const { __tsan_acquire(tag()); }
#else
  void note_release() const {}
  void note_acquire() const {}
#endif

 private:
  /// The same for every mapping of this memory.
  [[nodiscard]] void* tag() const;

  std::uint64_t inode_ = 0;
  const std::uint32_t generation_ = fork_generation();
  std::byte* mapping_ = nullptr;
  std::size_t ring_bytes_ = 0;
};

}  // namespace tensorway::transports
