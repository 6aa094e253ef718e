#include "buffer_cache.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>

#include "tensorway/backend/process.h"
#include "tensorway/detail/pool.h"
#include "tensorway/error.h"

namespace tensorway::detail {
namespace {

constexpr std::size_t kAlignment = 64;
constexpr std::size_t kHugePage = std::size_t{2} << 20;
/// From this size on a block lies in huge pages, from which `cma` copies twice as fast.
constexpr std::size_t kMinMappedBytes = kHugePage / 2;
/// Mapped blocks under `kHugePage` are allocated this many at a time, which fills whole huge pages.
constexpr std::size_t kBlocksPerSlab = 16;
constexpr std::size_t kMaxBufferBytes = std::size_t{1} << 46;

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

// Eight sizes per doubling: similar buffers share blocks, and at most an eighth is wasted.
std::size_t block_size_for(std::size_t size) {
  return round_up(std::max(size, kAlignment), std::max(std::bit_floor(size) / 8, kAlignment));
}

void* new_block(std::size_t size) {
  if (size < kMinMappedBytes) return std::aligned_alloc(kAlignment, size);
  void* mapping = mmap(nullptr, size + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return nullptr;
  const auto address = reinterpret_cast<std::uintptr_t>(mapping);
  const std::size_t before = round_up(address, kHugePage) - address;
  std::byte* block = static_cast<std::byte*>(mapping) + before;
  if (before > 0) munmap(mapping, before);
  munmap(block + size, kHugePage - before);
  madvise(block, size, MADV_HUGEPAGE);
  return block;
}

void delete_block(void* block, std::size_t size) {
  if (size < kMinMappedBytes) return std::free(block);
  munmap(block, size);
}

}  // namespace

BufferCache::BufferCache(std::size_t capacity) : generation_(fork_generation()), capacity_(capacity) {}

Buffer BufferCache::allocate(std::size_t size) {
  const std::size_t block_size = block_size_for(size);
  void* block = size <= kMaxBufferBytes ? take(block_size) : nullptr;
  if (block == nullptr) throw Overloaded(fmt::format("out of memory for a buffer of {} bytes", size));
  auto deleter = [self = shared_from_this(), block_size](void* freed) { self->give_back(freed, block_size); };
  return {block, size, std::shared_ptr<void>(block, std::move(deleter), PoolAllocator<std::byte>())};
}

void* BufferCache::take(std::size_t block_size) {
  {
    const std::lock_guard lock(mutex_);
    if (FreeList& list = free_lists_[block_size]; !list.blocks.empty()) {
      void* block = list.blocks.back();
      list.blocks.pop_back();
      list.stale = std::min(list.stale, list.blocks.size());
      cached_ -= block_size;
      return block;
    }
  }
  if (block_size < kMinMappedBytes || block_size >= kHugePage) return new_block(block_size);
  auto* slab = static_cast<std::byte*>(new_block(kBlocksPerSlab * block_size));
  for (std::size_t i = kBlocksPerSlab - 1; slab != nullptr && i > 0; --i)
    give_back(slab + i * block_size, block_size);
  return slab;
}

void BufferCache::give_back(void* block, std::size_t block_size) {
  // In a forked child the mutex may belong to a thread that no longer exists.
  if (generation_ == fork_generation()) {
    const std::lock_guard lock(mutex_);
    if (cached_ + block_size <= capacity_) {
      free_lists_[block_size].blocks.push_back(block);
      cached_ += block_size;
      return;
    }
  }
  delete_block(block, block_size);
}

void BufferCache::free_idle(bool all) {
  std::vector<std::pair<void*, std::size_t>> idle;
  std::unique_lock lock(mutex_);
  for (auto& [size, list] : free_lists_) {
    const std::size_t count = all ? list.blocks.size() : list.stale;
    for (std::size_t i = 0; i < count; ++i) idle.emplace_back(list.blocks[i], size);
    list.blocks.erase(list.blocks.begin(), list.blocks.begin() + static_cast<std::ptrdiff_t>(count));
    cached_ -= count * size;
    list.stale = list.blocks.size();
  }
  lock.unlock();
  for (const auto& [block, size] : idle) delete_block(block, size);
}

void BufferCache::close() {
  capacity_ = 0;
  empty();
}

}  // namespace tensorway::detail
