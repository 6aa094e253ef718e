#include "codec/strided.h"

#include <ATen/EmptyTensor.h>
#include <c10/core/CPUAllocator.h>

#include <algorithm>
#include <memory>
#include <tuple>
#include <utility>

#include "common/device_memory.h"

namespace tensorway::rpc::detail {
namespace {

/// Sending this much of a base is cheaper than packing the view, and lets the view keep its strides.
constexpr std::int64_t kMaxGapBytes = 4096;

/// Stands for the buffer's index of a tensor on the meta device, which has no memory.
constexpr std::int32_t kMeta = -2;

std::int64_t size_of(c10::ScalarType dtype) { return static_cast<std::int64_t>(c10::elementSize(dtype)); }

/// The sizes with each expanded dimension cut to its one element.
c10::DimVector distinct_sizes(const Part& part) {
  c10::DimVector sizes = part.sizes;
  for (std::size_t dim = 0; dim < sizes.size(); ++dim) {
    if (part.strides[dim] == 0) sizes[dim] = 1;
  }
  return sizes;
}

/// A type of the same width that torch can copy bit for bit, which it cannot do for every type.
c10::ScalarType copyable_type(c10::ScalarType dtype) {
  for (const auto type : {at::kByte, at::kShort, at::kInt, at::kLong}) {
    if (size_of(type) == size_of(dtype)) return type;
  }
  return dtype;
}

/// The bytes of its storage that a part spans.
struct ByteSpan {
  Part* part;
  std::int32_t* buffer;
  std::int64_t begin;
  std::int64_t end;

  [[nodiscard]] const c10::StorageImpl* storage() const { return part->storage.unsafeGetStorageImpl(); }

  [[nodiscard]] std::int64_t element_bytes() const {
    return std::min(end - begin, c10::multiply_integers(distinct_sizes(*part)) * size_of(part->dtype));
  }

  [[nodiscard]] bool same_view(const ByteSpan& other) const {
    return begin == other.begin && part->dtype == other.part->dtype && part->sizes == other.part->sizes &&
           part->strides == other.part->strides;
  }
};

/// Whether the views are boxes of one array that do not meet, as those of `chunk` and `split` are. False also
/// where that cannot be told from their offsets.
bool are_separate_boxes(std::span<const ByteSpan> views) {
  const Part& first = *views.front().part;
  c10::DimVector dims;
  for (std::size_t dim = 0; dim < first.strides.size(); ++dim) {
    if (first.strides[dim] > 0) dims.push_back(static_cast<std::int64_t>(dim));
  }
  std::ranges::sort(dims, std::greater(), [&](std::int64_t dim) { return first.strides[dim]; });

  // An offset is one index for each dimension, and what is left below the smallest stride.
  struct Box {
    c10::DimVector begin;
    c10::DimVector end;
  };
  std::vector<Box> boxes;
  for (const ByteSpan& view : views) {
    if (view.part->dtype != first.dtype || view.part->strides != first.strides) return false;
    Box& box = boxes.emplace_back();
    std::int64_t rest = (view.begin - views.front().begin) / size_of(first.dtype);
    for (const std::int64_t dim : dims) {
      box.begin.push_back(rest / first.strides[dim]);
      box.end.push_back(box.begin.back() + view.part->sizes[dim]);
      rest %= first.strides[dim];
    }
    box.begin.push_back(rest);
    box.end.push_back(rest + 1);
    // Indices name different elements only if the inner ones stay below each stride.
    std::int64_t reach = rest;
    for (std::size_t level = dims.size(); level-- > 0;) {
      if (reach >= first.strides[dims[level]]) return false;
      reach += (box.end[level] - 1) * first.strides[dims[level]];
    }
  }
  // Each begins where all before it have ended, in one dimension for all.
  for (std::size_t level = 0; level <= dims.size(); ++level) {
    std::ranges::sort(boxes, {}, [level](const Box& box) { return box.begin[level]; });
    const auto meet = [level](const Box& one, const Box& next) { return one.end[level] > next.begin[level]; };
    if (std::ranges::adjacent_find(boxes, meet) == boxes.end()) return true;
  }
  return false;
}

/// Whether interleaved views, such as two columns, have no element in common. Where their offsets do not show
/// it, marks each view's elements in a scratch image of the storage, of which only those are ever touched.
bool are_disjoint(std::span<const ByteSpan> views, std::int64_t end) {
  if (are_separate_boxes(views)) return true;
  std::int64_t unit = size_of(views.front().part->dtype);
  for (const ByteSpan& view : views) unit = std::min(unit, size_of(view.part->dtype));
  const std::int64_t begin = views.front().begin;
  const at::TensorBase image = at::detail::empty_cpu({(end - begin) / unit}, at::kBool);

  std::vector<at::Tensor> marks;
  for (const ByteSpan& view : views) {
    const std::int64_t width = size_of(view.part->dtype) / unit;
    c10::DimVector sizes = distinct_sizes(*view.part);
    c10::DimVector strides = view.part->strides;
    for (std::int64_t& stride : strides) stride *= width;
    sizes.push_back(width);
    strides.push_back(1);
    const TensorLayout layout{at::kBool, (view.begin - begin) / unit, sizes, strides};
    marks.push_back(layout.view(image.storage()).zero_());
  }
  return std::ranges::all_of(marks, [](const at::Tensor& mark) {
    const bool taken = mark.any().item<bool>();
    mark.fill_(true);
    return !taken;
  });
}

/// Builds the buffers of one message, and rewrites each part's offset and strides to refer to its buffer.
class BufferBuilder {
 public:
  explicit BufferBuilder(SendBuffers& send_buffers) : send_buffers_(send_buffers) {}

  /// `views` are of one storage, in order, and span it without a break up to `end`.
  void add(std::span<const ByteSpan> views, std::int64_t end) {
    std::int64_t wanted = 0;
    for (const ByteSpan& view : views) wanted += view.element_bytes();
    if (end - views.front().begin <= wanted + kMaxGapBytes) return add_whole(views, end);

    std::vector<std::span<const ByteSpan>> groups;
    std::vector<ByteSpan> distinct;
    for (auto first = views.begin(); first != views.end();) {
      const auto last =
          std::find_if_not(first, views.end(), [&](const ByteSpan& v) { return first->same_view(v); });
      groups.emplace_back(first, last);
      distinct.push_back(*first);
      first = last;
    }
    if (groups.size() == 1) return add_packed(views);
    if (!are_disjoint(distinct, end)) return add_whole(views, end);
    for (const std::span<const ByteSpan> group : groups) add(group, group.front().end);
  }

  /// An empty part has a buffer too, since that is what a device map acts on.
  std::int32_t add_empty(const Part& part) { return append(send_buffers_.buffer_for(part.storage, 0, 0)); }

  std::vector<Buffer> take() { return std::move(buffers_); }

 private:
  void add_whole(std::span<const ByteSpan> views, std::int64_t end) {
    // Offsets count elements, so the buffer starts on a boundary of the widest type among the views.
    std::int64_t begin = views.front().begin;
    for (const ByteSpan& view : views) begin -= begin % size_of(view.part->dtype);
    const std::int32_t buffer = append(send_buffers_.buffer_for(views.front().part->storage, begin, end));
    for (const ByteSpan& view : views) {
      *view.buffer = buffer;
      view.part->offset = (view.begin - begin) / size_of(view.part->dtype);
    }
  }

  /// `views` are all the same view.
  void add_packed(std::span<const ByteSpan> views) {
    const Part& part = *views.front().part;
    // The caller does not know of this copy, and may drop its source while it is still in the stream.
    if (!part.storage.device().is_cpu()) storage_for_use(buffer_of(part.storage));
    const TensorLayout bits{copyable_type(part.dtype), part.offset, distinct_sizes(part), part.strides};
    const at::Tensor packed = bits.view(part.storage).clone(c10::MemoryFormat::Preserve);
    const std::int32_t buffer = append(send_buffers_.own_storage(packed.storage()));
    for (const ByteSpan& view : views) {
      *view.buffer = buffer;
      view.part->offset = 0;
      for (std::size_t dim = 0; dim < view.part->strides.size(); ++dim) {
        if (view.part->strides[dim] != 0) view.part->strides[dim] = packed.strides()[dim];
      }
    }
  }

  std::int32_t append(Buffer buffer) {
    buffers_.push_back(std::move(buffer));
    return static_cast<std::int32_t>(buffers_.size() - 1);
  }

  SendBuffers& send_buffers_;
  std::vector<Buffer> buffers_;
};

c10::Storage resizable_storage(c10::DataPtr data, std::size_t size) {
  return {c10::Storage::use_byte_size_t(), size, std::move(data), c10::GetCPUAllocator(), /*resizable=*/true};
}

/// The range of a storage that a buffer covers: all of it, unless the message has never left this process.
struct StorageRange {
  c10::Storage storage;
  std::int64_t begin = 0;
  std::size_t size = 0;
};

StorageRange adopt(const Buffer& buffer) {
  if (!buffer.device.is_cpu()) {
    c10::Storage storage = storage_for_use(buffer);
    if (buffer.size == 0) return {std::move(storage)};
    const auto begin =
        reinterpret_cast<std::uintptr_t>(buffer.data) - reinterpret_cast<std::uintptr_t>(storage.data());
    wire::require(begin <= storage.nbytes() && buffer.size <= storage.nbytes() - begin,
                  "the storage of one of its buffers was resized");
    return {std::move(storage), static_cast<std::int64_t>(begin), buffer.size};
  }
  if (buffer.size == 0) return {resizable_storage({nullptr, at::kCPU}, 0)};
  using Owner = std::shared_ptr<void>;
  const auto drop = [](void* owner) { delete static_cast<Owner*>(owner); };
  return {resizable_storage({buffer.data, new Owner(buffer.owner), drop, at::kCPU}, buffer.size), 0,
          buffer.size};
}

at::Tensor read_part(wire::Reader& in, std::span<const StorageRange> buffers) {
  auto [layout, buffer] = TensorLayout::read(in);
  wire::require(!c10::isQIntType(layout.dtype), "a tensor has an impossible shape or type");
  if (buffer == kMeta) {
    layout.offset = 0;
    return layout.view(at::detail::empty_strided_meta(layout.sizes, layout.strides, layout.dtype).storage());
  }
  wire::require(buffer >= 0 && std::cmp_less(buffer, buffers.size()), "a tensor's buffer is missing");
  const StorageRange& range = buffers[buffer];
  const std::size_t bytes = layout.storage_bytes();
  const bool fits = bytes == 0 ? layout.offset == 0 && range.size == 0 : bytes <= range.size;
  wire::require(fits && range.begin % size_of(layout.dtype) == 0, "a tensor does not fit its buffer");
  layout.offset += range.begin / size_of(layout.dtype);
  return layout.view(range.storage);
}

}  // namespace

Part::Part(const at::TensorBase& tensor) : TensorLayout(of(tensor)), storage(tensor.storage()) {
  dtype = c10::toUnderlying(dtype);
}

Part::Part(c10::Storage memory, c10::ScalarType type, std::int64_t first, std::int64_t count)
    : TensorLayout{type, first, {count}, {1}}, storage(std::move(memory)) {}

std::vector<Buffer> write_parts(std::span<Part> parts, SendBuffers& send_buffers, wire::Writer& out) {
  std::vector<std::int32_t> buffer_ids(parts.size(), kMeta);
  c10::SmallVector<ByteSpan, 4> spans;
  BufferBuilder builder(send_buffers);
  for (std::size_t index = 0; index < parts.size(); ++index) {
    Part& part = parts[index];
    if (part.storage.device_type() == at::kMeta) continue;
    const std::size_t end = part.storage_bytes();
    if (end == 0) {
      buffer_ids[index] = builder.add_empty(part);
      part.offset = 0;
    } else if (end > part.storage.nbytes() || part.storage.data() == nullptr) {
      throw InvalidArgument("cannot send a tensor whose storage was freed or shrunk");
    } else {
      spans.push_back(
          {&part, &buffer_ids[index], part.offset * size_of(part.dtype), static_cast<std::int64_t>(end)});
    }
  }
  std::ranges::sort(spans, {}, [](const ByteSpan& s) { return std::tuple(s.storage(), s.begin, s.end); });

  for (auto* first = spans.begin(); first != spans.end();) {
    std::int64_t end = first->end;
    auto* last = first + 1;
    for (; last != spans.end() && last->storage() == first->storage() && last->begin <= end; ++last) {
      end = std::max(end, last->end);
    }
    builder.add({first, last}, end);
    first = last;
  }

  out.put_count(parts.size());
  for (std::size_t index = 0; index < parts.size(); ++index) parts[index].write(out, buffer_ids[index]);
  return builder.take();
}

std::vector<at::Tensor> read_parts(wire::Reader& in, std::span<const Buffer> buffers) {
  c10::SmallVector<StorageRange, 4> ranges;
  ranges.reserve(buffers.size());
  for (const Buffer& buffer : buffers) ranges.push_back(adopt(buffer));
  std::vector<at::Tensor> parts(in.get_count());
  for (at::Tensor& part : parts) part = read_part(in, ranges);
  return parts;
}

}  // namespace tensorway::rpc::detail
