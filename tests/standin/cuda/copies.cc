// Copies and fills.

#include <algorithm>
#include <numeric>

#include "cuda/memory.h"

namespace standin {
namespace {

constexpr std::size_t kPiece = 1 << 20;
/// How much of a copy from pageable memory may still be on its way when the call returns.
constexpr std::size_t kStaging = 64 << 10;

/// One end of a copy. It has no block if it is pageable.
struct End {
  End(CUdeviceptr pointer, std::size_t size) : block(live_block_at(pointer)) {
    require(pointer != 0 && (block == nullptr || size <= block->base + block->size - pointer));
    bytes = block != nullptr ? block->bytes + (pointer - block->base) : reinterpret_cast<std::byte*>(pointer);
  }

  [[nodiscard]] bool on_device() const { return block != nullptr && block->on_device(); }

  void use(int change) const {
    if (block == nullptr) return;
    if (block->freed) fatal("a copy runs after its memory was freed or unmapped");
    block->users += change;
  }

  std::shared_ptr<Block> block;
  std::byte* bytes;
};

/// Goes through `size` bytes in pieces, from either end, so that no byte vouches for another.
template <typename Action>
Point enqueue_pieces(const std::shared_ptr<Stream>& stream, const End& target, const End& source,
                     std::size_t size, Action action) {
  const bool backwards = stream->dice.below(2) == 0;
  const auto run = [=](Lock& lock) {
    target.use(1);
    source.use(1);
    lock.unlock();
    const std::size_t count = (size + kPiece - 1) / kPiece;
    for (std::size_t i = 0; i < count; ++i) {
      const std::size_t offset = (backwards ? count - 1 - i : i) * kPiece;
      action(target.bytes + offset, source.bytes + offset, std::min(kPiece, size - offset));
    }
    lock.lock();
    target.use(-1);
    source.use(-1);
  };
  return enqueue(stream, {Work::Kind::kCopy, run});
}

void copy(Lock& lock, CUdeviceptr to, CUdeviceptr from, std::size_t size, CUstream handle, bool synchronous) {
  const auto stream = stream_of(handle);
  if (size == 0) return;
  End target(to, size), source(from, size);
  if (to < from + size && from < to + size && to != from) fatal("the two ends of a copy overlap");

  StandinCounters& counters = driver().counters;
  if (source.on_device()) {
    (target.on_device() ? counters.device_to_device_bytes : counters.device_to_host_bytes) += size;
  } else if (target.on_device()) {
    counters.host_to_device_bytes += size;
  }

  const std::size_t staged = source.block == nullptr && target.on_device() ? std::min(size, kStaging) : 0;
  const Point end = enqueue_pieces(stream, target, source, size - staged, &std::memmove);
  const bool pageable = source.block == nullptr || target.block == nullptr;
  const bool between_hosts = !source.on_device() && !target.on_device();
  const bool between_devices = source.on_device() && target.on_device();
  if (!pageable && !between_hosts && (!synchronous || between_devices)) return;

  ++counters.blocking_copies;
  // Not even a failure may end this wait: the caller is free to drop its memory afterwards.
  driver().progress.wait(lock, [&] { return end.reached(); });
  healthy(stream->context);
  if (staged == 0) return;
  const auto tail =
      std::make_shared<std::vector<std::byte>>(source.bytes + size - staged, source.bytes + size);
  target.bytes += size - staged;
  source.bytes = tail->data();
  enqueue_pieces(
      stream, target, source, staged,
      [tail](std::byte* out, const std::byte* in, std::size_t count) { std::memcpy(out, in, count); });
}

/// Peer access does not cover memory from a pool.
void require_reachable(CUdeviceptr source, CUstream stream) {
  const auto block = block_at(source);
  require(block == nullptr || block->kind != Block::Kind::kStreamOrdered ||
          block->context == &stream_of(stream)->context);
}

}  // namespace
}  // namespace standin

using namespace standin;

CUresult cuMemcpyAsync(CUdeviceptr target, CUdeviceptr source, std::size_t size, CUstream stream) {
  return api([&](Lock& lock) {
    ++driver().counters.copy_calls;
    require_reachable(source, stream);
    copy(lock, target, source, size, stream, false);
  });
}

#if CUDA_VERSION >= 13000
CUresult cuMemcpyBatchAsync(CUdeviceptr* targets, CUdeviceptr* sources, std::size_t* sizes, std::size_t count,
                            CUmemcpyAttributes* attributes, std::size_t* firsts, std::size_t attribute_count,
                            CUstream stream) {
  return api([&](Lock& lock) {
    ++driver().counters.copy_calls;
    require(stream != nullptr && stream != CU_STREAM_LEGACY);
    require(attribute_count > 0 && attribute_count <= count && firsts[0] == 0);
    for (std::size_t i = 0; i < attribute_count; ++i) {
      require(attributes[i].srcAccessOrder != CU_MEMCPY_SRC_ACCESS_ORDER_INVALID);
      require(firsts[i] < count && (i == 0 || firsts[i] > firsts[i - 1]));
    }
    std::vector<std::size_t> order(count);
    std::iota(order.begin(), order.end(), 0);
    for (std::size_t i = count; i > 1; --i) std::swap(order[i - 1], order[stream_of(stream)->dice.below(i)]);
    for (const std::size_t i : order) require_reachable(sources[i], stream);
    for (const std::size_t i : order) copy(lock, targets[i], sources[i], sizes[i], stream, false);
  });
}
#endif

CUresult cuMemcpyPeerAsync(CUdeviceptr target, CUcontext /*its_context*/, CUdeviceptr source,
                           CUcontext /*its_context*/, std::size_t size, CUstream stream) {
  return api([&](Lock& lock) {
    ++driver().counters.copy_calls;
    copy(lock, target, source, size, stream, false);
  });
}

CUresult cuMemcpy(CUdeviceptr target, CUdeviceptr source, std::size_t size) {
  return api([&](Lock& lock) {
    ++driver().counters.copy_calls;
    copy(lock, target, source, size, nullptr, true);
  });
}

CUresult cuMemsetD8Async(CUdeviceptr pointer, unsigned char value, std::size_t size, CUstream handle) {
  return api([&](Lock&) {
    const auto stream = stream_of(handle);
    if (size == 0) return;
    const End target(pointer, size);
    require(target.block != nullptr);
    enqueue_pieces(
        stream, target, target, size,
        [value](std::byte* out, const std::byte*, std::size_t count) { std::memset(out, value, count); });
  });
}
