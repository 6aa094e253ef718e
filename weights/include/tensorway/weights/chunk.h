#pragma once

#include "tensorway/backend/wire.h"
#include "tensorway/weights/copy.h"

// A chunk is the unit of copying, sending, relaying, deltas and checksums. Packed, it is its slices one after
// the other, each in row-major order and in the type in which it is sent.

namespace tensorway::weights {

inline constexpr std::int64_t kMaxChunkBytes = std::int64_t{1} << 20;

/// A strided part of a rank's snapshot.
struct Slice {
  /// Of the first element, in bytes.
  std::int64_t position = 0;
  Dims shape;
  Dims strides;
  ElementType stored;
  ElementType sent;

  static auto fields(auto& self) {
    return std::tie(self.position, self.shape, self.strides, self.stored, self.sent);
  }
};

/// Where a slice lies in one of the user's arrays. Tied weights give one slice several placements.
struct Placement {
  std::uint32_t array = 0;
  /// From the array's first element to the slice's, in bytes.
  std::int64_t offset = 0;
  /// Its index in the chunk.
  std::uint32_t slice = 0;
};

struct Chunk {
  std::vector<Slice> slices;
  /// In the order of the slices. They stay with the owner of the arrays.
  std::vector<Placement> placements;

  /// Rounded up to an even number, for deltas.
  [[nodiscard]] std::size_t packed_bytes() const;
  /// Whether the snapshot has its packed bytes as they are, from the first slice's position on.
  [[nodiscard]] bool is_packed_in_snapshot() const;
  static auto fields(auto& self) { return std::tie(self.slices); }
};

/// All that one subscriber wants from one rank. Subscribers with equal selections can relay for each other.
using Selection = std::vector<Chunk>;

/// Cuts slices of any size into chunks that are as full as whole rows allow.
class SelectionBuilder {
 public:
  explicit SelectionBuilder(std::span<const Array> arrays) : arrays_(arrays) {}

  /// `slice` is not empty.
  void add(const Slice& slice, std::span<const Placement> placements);

  [[nodiscard]] std::int64_t bytes() const { return bytes_; }
  Selection finish() && { return std::move(chunks_); }

 private:
  void add_part(const Slice& slice, const Box& part, std::span<const Placement> placements);

  std::span<const Array> arrays_;
  Selection chunks_;
  std::int64_t bytes_ = 0;
  /// Bytes that the last chunk can still take.
  std::int64_t room_ = 0;
};

/// Throws `InvalidMessage` unless every chunk is within the size limit and inside the snapshot.
Selection parse_selection(Bytes bytes, std::int64_t snapshot_bytes);

void pack_from_snapshot(const Chunk& chunk, const std::byte* snapshot, std::byte* packed,
                        const Registry& registry);

/// The bytes that the user's arrays are copied from or to.
enum class Form : std::uint8_t { kSnapshot, kPacked };

void copy_to_arrays(const Chunk& chunk, Form form, const std::byte* from, std::span<const Array> arrays,
                    const Registry& registry);
void copy_from_arrays(const Chunk& chunk, Form form, std::byte* to, std::span<const Array> arrays,
                      const Registry& registry);

}  // namespace tensorway::weights
