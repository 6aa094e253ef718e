#pragma once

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

 private:
  const std::uint32_t generation_ = fork_generation();
  std::byte* mapping_ = nullptr;
  std::size_t ring_bytes_ = 0;
};

}  // namespace tensorway::transports
