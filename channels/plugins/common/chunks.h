#pragma once

#include <algorithm>
#include <vector>

#include "tensorway/backend/offload.h"

namespace tensorway::channels {

/// Consecutive pieces of a transfer. Both ends cut theirs alike, so a number is enough to name one.
using Chunk = std::vector<Range>;

/// Enqueuing this many copies takes a millisecond or two.
inline constexpr std::size_t kMostPiecesPerChunk = 512;

inline std::vector<Chunk> cut_into_chunks(Ranges ranges, std::size_t most_bytes) {
  std::vector<Chunk> chunks;
  std::size_t room = 0;
  for (Range rest : ranges) {
    while (rest.size > 0) {
      if (room == 0 || chunks.back().size() == kMostPiecesPerChunk) {
        chunks.emplace_back();
        room = most_bytes;
      }
      Range& piece = chunks.back().emplace_back(rest);
      piece.size = std::min(rest.size, room);
      room -= piece.size;
      rest.data += piece.size;
      rest.size -= piece.size;
    }
  }
  return chunks;
}

enum class Way { kGather, kScatter };

/// The copies between a chunk and `packed`, where its pieces lie end to end.
inline std::vector<DeviceCopy> copies_between(const Chunk& chunk, std::byte* packed, Way way) {
  std::vector<DeviceCopy> copies;
  for (const Range& piece : chunk) {
    copies.push_back(way == Way::kGather ? DeviceCopy{packed, piece.data, piece.size}
                                         : DeviceCopy{piece.data, packed, piece.size});
    packed += piece.size;
  }
  return copies;
}

}  // namespace tensorway::channels
