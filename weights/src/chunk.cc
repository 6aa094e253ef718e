#include "tensorway/weights/chunk.h"

#include <algorithm>
#include <numeric>

#include "tensorway/weights/codec.h"

namespace tensorway::weights {
namespace {

std::int64_t sent_bytes(const Slice& slice) { return element_count(slice.shape) * slice.sent.width; }

bool is_valid(const Slice& slice, std::int64_t snapshot_bytes) {
  const bool castable = slice.stored == slice.sent || (slice.stored.is_float() && slice.sent.is_float());
  if (!slice.stored.valid() || !slice.sent.valid() || !castable || slice.shape.size() > kMaxDims ||
      slice.strides.size() != slice.shape.size() || slice.position < 0 || slice.position > snapshot_bytes ||
      checked_bytes(slice.shape, slice.sent.width).value_or(0) == 0) {
    return false;
  }
  std::int64_t room = snapshot_bytes - slice.position - slice.stored.width;
  for (std::size_t dim = 0; dim < slice.shape.size(); ++dim) {
    const std::int64_t stride = slice.strides[dim];
    if (stride <= 0 || stride > kMaxBytes || slice.shape[dim] - 1 > room / stride) return false;
    room -= (slice.shape[dim] - 1) * stride;
  }
  return room >= 0;
}

/// Where each slice lies in `bytes`.
std::vector<View> slice_views(const Chunk& chunk, Form form, const std::byte* bytes) {
  // A view does not say whether it is read or written.
  auto* data = const_cast<std::byte*>(bytes);
  std::vector<View> views;
  views.reserve(chunk.slices.size());
  for (const Slice& slice : chunk.slices) {
    if (form == Form::kSnapshot) {
      views.push_back({data + slice.position, slice.stored, slice.strides});
    } else {
      views.push_back({data, slice.sent});
      data += sent_bytes(slice);
    }
  }
  return views;
}

std::vector<Copy> copies_to_arrays(const Chunk& chunk, Form form, const std::byte* bytes,
                                   std::span<const Array> arrays) {
  const std::vector<View> slices = slice_views(chunk, form, bytes);
  std::vector<Copy> copies;
  copies.reserve(chunk.placements.size());
  for (const Placement& placement : chunk.placements) {
    const Array& array = arrays[placement.array];
    const View view{static_cast<std::byte*>(array.memory.data) + placement.offset, array.tensor.type,
                    array.strides, array.memory.device};
    copies.push_back({chunk.slices[placement.slice].shape, view, slices[placement.slice]});
  }
  return copies;
}

/// Before the slices are written, so that a byte of padding is zero.
void clear_last_byte(const Chunk& chunk, std::byte* packed) {
  packed[chunk.packed_bytes() - 1] = std::byte{0};
}

}  // namespace

std::size_t Chunk::packed_bytes() const {
  std::size_t bytes = 0;
  for (const Slice& slice : slices) bytes += sent_bytes(slice);
  return bytes + bytes % 2;
}

bool Chunk::is_packed_in_snapshot() const {
  std::int64_t end = slices[0].position;
  for (const Slice& slice : slices) {
    if (slice.position != end || slice.stored != slice.sent) return false;
    std::int64_t stride = slice.sent.width;
    for (std::size_t dim = slice.shape.size(); dim-- > 0; stride *= slice.shape[dim]) {
      if (slice.shape[dim] > 1 && slice.strides[dim] != stride) return false;
    }
    end += sent_bytes(slice);
  }
  return (end - slices[0].position) % 2 == 0;
}

void SelectionBuilder::add(const Slice& slice, std::span<const Placement> placements) {
  const Dims& shape = slice.shape;
  bytes_ += sent_bytes(slice);
  // A row is the largest block of trailing dimensions that fits a chunk. The dimension before it is cut, and
  // those before that are taken one index at a time.
  std::size_t row_dim = shape.size();
  std::int64_t row_bytes = slice.sent.width;
  while (row_dim > 1 && row_bytes * shape[row_dim - 1] <= kMaxChunkBytes) row_bytes *= shape[--row_dim];
  Box part{Dims(shape.size(), 0), shape};
  std::fill_n(part.shape.begin(), row_dim, 1);
  for (std::int64_t done = 0, rows = sent_bytes(slice) / row_bytes; done < rows;) {
    if (room_ < row_bytes) {
      chunks_.emplace_back();
      room_ = kMaxChunkBytes;
    }
    std::int64_t taken = 1;
    if (row_dim > 0) {
      std::int64_t rest = done;
      for (std::size_t dim = row_dim; dim-- > 0; rest /= shape[dim]) part.offset[dim] = rest % shape[dim];
      const std::size_t cut = row_dim - 1;
      taken = part.shape[cut] = std::min(shape[cut] - part.offset[cut], room_ / row_bytes);
    }
    add_part(slice, part, placements);
    room_ -= taken * row_bytes;
    done += taken;
  }
}

void SelectionBuilder::add_part(const Slice& slice, const Box& part, std::span<const Placement> placements) {
  const auto moved = [&](std::int64_t start, const Dims& strides) {
    return std::inner_product(part.offset.begin(), part.offset.end(), strides.begin(), start);
  };
  Chunk& chunk = chunks_.back();
  for (const Placement& placement : placements) {
    chunk.placements.push_back({placement.array, moved(placement.offset, arrays_[placement.array].strides),
                                static_cast<std::uint32_t>(chunk.slices.size())});
  }
  chunk.slices.push_back(
      {moved(slice.position, slice.strides), part.shape, slice.strides, slice.stored, slice.sent});
}

Selection parse_selection(Bytes bytes, std::int64_t snapshot_bytes) {
  auto selection = decode<Selection>(bytes);
  for (const Chunk& chunk : selection) {
    std::int64_t size = 0;
    for (const Slice& slice : chunk.slices) {
      if (!is_valid(slice, snapshot_bytes)) throw InvalidMessage("a selection reaches outside the snapshot");
      size += sent_bytes(slice);
      if (size > kMaxChunkBytes) throw InvalidMessage("a selection has a chunk of over 1 MiB");
    }
    if (size == 0) throw InvalidMessage("a selection has an empty chunk");
  }
  return selection;
}

void pack_from_snapshot(const Chunk& chunk, const std::byte* snapshot, std::byte* packed,
                        const Registry& registry) {
  const std::vector<View> from = slice_views(chunk, Form::kSnapshot, snapshot);
  const std::vector<View> to = slice_views(chunk, Form::kPacked, packed);
  std::vector<Copy> copies;
  copies.reserve(to.size());
  for (std::size_t index = 0; index < to.size(); ++index)
    copies.push_back({chunk.slices[index].shape, to[index], from[index]});
  clear_last_byte(chunk, packed);
  copy_all(copies, Stores::kCached, registry);
}

void copy_to_arrays(const Chunk& chunk, Form form, const std::byte* from, std::span<const Array> arrays,
                    const Registry& registry) {
  copy_all(copies_to_arrays(chunk, form, from, arrays), Stores::kNonTemporal, registry);
}

void copy_from_arrays(const Chunk& chunk, Form form, std::byte* to, std::span<const Array> arrays,
                      const Registry& registry) {
  std::vector<Copy> copies = copies_to_arrays(chunk, form, to, arrays);
  for (Copy& copy : copies) std::swap(copy.to, copy.from);
  if (form == Form::kPacked) clear_last_byte(chunk, to);
  // A packed chunk is read again at once.
  copy_all(copies, form == Form::kPacked ? Stores::kCached : Stores::kNonTemporal, registry);
}

}  // namespace tensorway::weights
