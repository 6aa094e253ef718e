#include "tensorway/weights/copy.h"

#include <array>
#include <cstring>
#include <numeric>
#include <set>
#include <thread>
#include <utility>

#include "simd.h"
#include "strided.h"

namespace tensorway::weights {
namespace {

#if defined(__x86_64__)
constexpr std::size_t kCacheLine = 64;
/// Shorter runs would mix too many cached stores, at their ends, with the others.
constexpr std::size_t kMinNonTemporalBytes = 1024;

[[gnu::target("avx2")]] void copy_non_temporal(std::byte* to, const std::byte* from, std::size_t size) {
  std::size_t done = -reinterpret_cast<std::uintptr_t>(to) % kCacheLine;
  std::memcpy(to, from, done);
  for (; done + kCacheLine <= size; done += kCacheLine) {
    const auto* in = reinterpret_cast<const __m256i*>(from + done);
    auto* out = reinterpret_cast<__m256i*>(to + done);
    const __m256i low = _mm256_loadu_si256(in);
    const __m256i high = _mm256_loadu_si256(in + 1);
    _mm256_stream_si256(out, low);
    _mm256_stream_si256(out + 1, high);
  }
  std::memcpy(to + done, from + done, size - done);
}
#endif

void copy_bytes(std::byte* to, const std::byte* from, std::size_t size, [[maybe_unused]] Stores stores) {
#if defined(__x86_64__)
  if (stores == Stores::kNonTemporal && size >= kMinNonTemporalBytes && has_avx2())
    return copy_non_temporal(to, from, size);
#endif
  std::memcpy(to, from, size);
}

/// Copies `axis.length` elements, whose strides are `axis.stride` at `to` and the other one at `from`.
void copy_elements(std::byte* to, const std::byte* from, const Axis axis, std::size_t width) {
  const auto copy_each = [=](auto size) {
    for (std::int64_t index = 0; index < axis.length; ++index)
      std::memcpy(to + index * axis.stride, from + index * axis.other_stride, size);
  };
  // With a constant size, the copy is one instruction.
  switch (width) {
    case 1:
      return copy_each(std::integral_constant<std::size_t, 1>());
    case 2:
      return copy_each(std::integral_constant<std::size_t, 2>());
    case 4:
      return copy_each(std::integral_constant<std::size_t, 4>());
    default:
      return copy_each(width);
  }
}

/// Gathers, casts and scatters a batch of elements at a time.
void cast_elements(std::byte* to, ElementType to_type, const std::byte* from, ElementType from_type,
                   const Axis& axis) {
  constexpr std::int64_t kBatch = 512;
  std::array<std::byte, kBatch * sizeof(double)> gathered;
  std::array<std::byte, kBatch * sizeof(double)> converted;
  for (std::int64_t done = 0; done < axis.length; done += kBatch) {
    const std::int64_t count = std::min(kBatch, axis.length - done);
    copy_elements(gathered.data(), from + done * axis.other_stride,
                  {count, from_type.width, axis.other_stride}, from_type.width);
    cast(converted.data(), to_type, gathered.data(), from_type, count);
    copy_elements(to + done * axis.stride, converted.data(), {count, axis.stride, to_type.width},
                  to_type.width);
  }
}

void copy_on_host(const Copy& copy, Stores stores) {
  const View& to = copy.to;
  const View& from = copy.from;
  const std::vector<Axis> axes =
      simplest_axes(copy.shape, to.strides, to.type.width, from.strides, from.type.width);
  const Axis& row = axes.front();
  const bool adjacent = row.stride == to.type.width && row.other_stride == from.type.width;
  for_each_offset(std::span(axes).subspan(1), [&](std::int64_t to_offset, std::int64_t from_offset) {
    std::byte* out = to.data + to_offset;
    const std::byte* in = from.data + from_offset;
    if (to.type == from.type) {
      adjacent ? copy_bytes(out, in, row.length * row.stride, stores)
               : copy_elements(out, in, row, to.type.width);
    } else {
      adjacent ? cast(out, to.type, in, from.type, row.length)
               : cast_elements(out, to.type, in, from.type, row);
    }
  });
}

void wait_for(const std::shared_ptr<Event>& event, const StopCheck& check) {
  constexpr std::chrono::microseconds kPollInterval{20};
  for (Clock::time_point checked = Clock::now(); event && !event->done();) {
    std::this_thread::sleep_for(kPollInterval);
    if (!check || Clock::now() - checked < kCheckInterval) continue;
    check();
    checked = Clock::now();
  }
}

/// Strides without gaps, with the dimensions in the order that `strides` has them in memory.
Dims dense_like(std::span<const std::int64_t> shape, std::span<const std::int64_t> strides,
                std::int64_t width) {
  std::vector<std::size_t> order(shape.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::sort(order, {}, [&](std::size_t dim) { return std::abs(strides[dim]); });
  Dims dense(shape.size());
  for (const std::size_t dim : order) dense[dim] = std::exchange(width, width * shape[dim]);
  return dense;
}

/// Runs the copies that have a side on `gpu`. The CPU casts and reorders between the other side and a pinned
/// bounce buffer, so the GPU only copies runs of adjacent bytes, and needs no kernel.
void copy_through_pinned(std::span<const Copy> copies, Device gpu, Stores stores, DeviceDriver& driver) {
  const auto gpu_side = [&](const Copy& copy) {
    return copy.to.device == gpu ? &copy.to : copy.from.device == gpu ? &copy.from : nullptr;
  };
  std::size_t bytes = 0;
  for (const Copy& copy : copies) {
    if (const View* view = gpu_side(copy)) bytes += element_count(copy.shape) * view->type.width;
  }
  const Buffer pinned = driver.allocate_pinned(gpu, bytes);
  std::byte* free = pinned.bytes().data();
  std::vector<DeviceCopy> runs;
  std::vector<Dims> bounce_strides;
  std::vector<Copy> from_bounce;
  for (const Copy& copy : copies) {
    const View* view = gpu_side(copy);
    if (view == nullptr) continue;
    const bool writes = view == &copy.to;
    const std::int64_t width = view->type.width;
    const View bounce{std::exchange(free, free + element_count(copy.shape) * width), view->type,
                      bounce_strides.emplace_back(dense_like(copy.shape, view->strides, width))};
    if (writes) {
      copy_on_host({copy.shape, bounce, copy.from}, Stores::kCached);
    } else {
      from_bounce.push_back({copy.shape, copy.to, bounce});
    }
    const std::vector<Axis> axes = simplest_axes(copy.shape, view->strides, width, bounce.strides, width);
    const bool adjacent = axes[0].stride == width && axes[0].other_stride == width;
    const std::size_t size = adjacent ? axes[0].length * width : width;
    for_each_offset(std::span(axes).subspan(adjacent ? 1 : 0),
                    [&](std::int64_t on_gpu, std::int64_t on_host) {
                      runs.push_back(writes ? DeviceCopy{view->data + on_gpu, bounce.data + on_host, size}
                                            : DeviceCopy{bounce.data + on_host, view->data + on_gpu, size});
                    });
  }
  const Stream stream = driver.copy_stream(gpu);
  try {
    driver.copy_all(runs, gpu, stream);
  } catch (const Error&) {
    // Those that were enqueued still use the pinned buffer.
    driver.drain(gpu);
    throw;
  }
  wait_for(driver.record(gpu, stream), {});
  for (const Copy& copy : from_bounce) copy_on_host(copy, stores);
}

}  // namespace

void copy_all(std::span<const Copy> copies, Stores stores, const Registry& registry) {
  std::set<Device> gpus;
  for (const Copy& copy : copies) {
    const Device device = copy.to.device.is_cpu() ? copy.from.device : copy.to.device;
    if (device.is_cpu()) {
      copy_on_host(copy, stores);
    } else {
      gpus.insert(device);
    }
  }
  for (const Device gpu : gpus) copy_through_pinned(copies, gpu, stores, registry.driver(gpu.type));
#if defined(__x86_64__)
  // No lock orders non-temporal stores.
  _mm_sfence();
#endif
}

void wait_for_streams(std::span<const Array> arrays, const Registry& registry, const StopCheck& check) {
  std::set<std::pair<Device, void*>> streams;
  for (const Array& array : arrays) {
    if (!array.memory.device.is_cpu()) streams.emplace(array.memory.device, array.memory.stream.handle);
  }
  for (const auto& [gpu, stream] : streams) wait_for(registry.driver(gpu.type).record(gpu, {stream}), check);
}

}  // namespace tensorway::weights
