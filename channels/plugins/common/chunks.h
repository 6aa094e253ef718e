#pragma once

#include <vector>

#include "../../src/cursor.h"
#include "tensorway/device.h"

namespace tensorway::channels {

/// Consecutive pieces of a transfer. Both ends cut their ranges alike, so an index is enough to name a chunk.
using Chunk = detail::Vector<iovec>;

/// Enqueuing this many copies takes a millisecond or two.
inline constexpr std::size_t kMostPiecesPerChunk = 512;

inline std::vector<Chunk> cut_into_chunks(Ranges ranges, std::size_t most_bytes) {
  std::vector<Chunk> chunks;
  for (Cursor cursor(ranges); cursor.remaining() > 0;)
    cursor.take(most_bytes, kMostPiecesPerChunk, chunks.emplace_back());
  return chunks;
}

/// The copies between a chunk and `packed`, where its pieces lie end to end: into `packed` if `gather`.
inline std::vector<DeviceCopy> copies_between(const Chunk& chunk, std::byte* packed, bool gather) {
  std::vector<DeviceCopy> copies;
  for (const auto& [data, size] : chunk) {
    copies.push_back(gather ? DeviceCopy{packed, data, size} : DeviceCopy{data, packed, size});
    packed += size;
  }
  return copies;
}

}  // namespace tensorway::channels
