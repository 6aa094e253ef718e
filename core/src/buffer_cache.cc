#include "buffer_cache.h"

#include <fmt/format.h>
#include <sys/mman.h>

#include <algorithm>
#include <bit>
#include <cstdlib>

#include "tensorway/backend/process.h"
#include "tensorway/detail/pool.h"
#include "tensorway/error.h"

namespace tensorway::detail {
namespace {

constexpr std::size_t kAlignment = 64;
constexpr std::size_t kHugePage = std::size_t{2} << 20;
/// From this size on a block lies in huge pages, which the kernel pins twice as fast as it copies small ones.
constexpr std::size_t kSmallestMapped = kHugePage / 2;
/// So many blocks that are smaller than a huge page always fill a whole number of them.
constexpr std::size_t kBlocksPerSlab = 16;
constexpr std::size_t kLargestBuffer = std::size_t{1} << 46;

std::size_t round_up(std::size_t size, std::size_t unit) { return (size + unit - 1) / unit * unit; }

// Eight sizes per doubling: similar buffers share blocks, and at most an eighth is wasted.
std::size_t block_size_for(std::size_t size) {
  return round_up(std::max(size, kAlignment), std::max(std::bit_floor(size) / 8, kAlignment));
}

void* new_block(std::size_t size) {
  if (size < kSmallestMapped) return std::aligned_alloc(kAlignment, size);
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
  if (size < kSmallestMapped) return std::free(block);
  munmap(block, size);
}

}  // namespace

BufferCache::BufferCache(std::size_t capacity) : generation_(fork_generation()), capacity_(capacity) {}

Buffer BufferCache::allocate(std::size_t size) {
  const std::size_t block_size = block_size_for(size);
  void* block = size <= kLargestBuffer ? take(block_size) : nullptr;
  if (block == nullptr) throw Overloaded(fmt::format("out of memory for a buffer of {} bytes", size));
  auto deleter = [self = shared_from_this(), block_size](void* freed) { self->give_back(freed, block_size); };
  return {block, size, std::shared_ptr<void>(block, std::move(deleter), PoolAllocator<std::byte>())};
}

void* BufferCache::take(std::size_t block_size) {
  {
    const std::lock_guard lock(mutex_);
    const auto found = shelves_.find(block_size);
    if (found != shelves_.end() && !found->second.blocks.empty()) {
      Shelf& shelf = found->second;
      void* block = shelf.blocks.back();
      shelf.blocks.pop_back();
      shelf.stale = std::min(shelf.stale, shelf.blocks.size());
      held_ -= block_size;
      return block;
    }
  }
  if (block_size < kSmallestMapped || block_size >= kHugePage) return new_block(block_size);
  auto* slab = static_cast<std::byte*>(new_block(kBlocksPerSlab * block_size));
  for (std::size_t i = kBlocksPerSlab - 1; slab != nullptr && i > 0; --i)
    give_back(slab + i * block_size, block_size);
  return slab;
}

void BufferCache::give_back(void* block, std::size_t block_size) {
  // In a forked child the mutex may belong to a thread that no longer exists.
  if (generation_ == fork_generation()) {
    const std::lock_guard lock(mutex_);
    if (held_ + block_size <= capacity_) {
      shelves_[block_size].blocks.push_back(block);
      held_ += block_size;
      return;
    }
  }
  delete_block(block, block_size);
}

void BufferCache::trim() {
  std::vector<std::pair<void*, std::size_t>> unused;
  {
    const std::lock_guard lock(mutex_);
    for (auto& [size, shelf] : shelves_) {
      for (std::size_t i = 0; i < shelf.stale; ++i) unused.emplace_back(shelf.blocks[i], size);
      shelf.blocks.erase(shelf.blocks.begin(),
                         shelf.blocks.begin() + static_cast<std::ptrdiff_t>(shelf.stale));
      held_ -= shelf.stale * size;
      shelf.stale = shelf.blocks.size();
    }
  }
  for (const auto& [block, size] : unused) delete_block(block, size);
}

void BufferCache::empty() {
  {
    const std::lock_guard lock(mutex_);
    for (auto& [size, shelf] : shelves_) shelf.stale = shelf.blocks.size();
  }
  trim();
}

void BufferCache::close() {
  {
    const std::lock_guard lock(mutex_);
    capacity_ = 0;
  }
  empty();
}

}  // namespace tensorway::detail
