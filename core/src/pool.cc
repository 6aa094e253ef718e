#include "tensorway/detail/pool.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <array>
#include <bit>
#include <new>

namespace tensorway::detail {
namespace {

constexpr std::size_t kSmallestShift = 5;
constexpr std::size_t kLargestShift = 17;
constexpr std::size_t kBytesPerClass = std::size_t{256} << 10;

struct FreeBlock {
  FreeBlock* next;
};

struct FreeList {
  FreeBlock* first;
  std::size_t bytes;
};

// Trivially destructible, because blocks are still freed while the thread's other objects are destroyed.
struct Cache {
  std::array<FreeList, kLargestShift - kSmallestShift + 1> lists;
  bool in_use;
  bool ended;
};
thread_local Cache cache{};

void* pop(FreeList& list, std::size_t shift) {
  FreeBlock* block = list.first;
  ASAN_UNPOISON_MEMORY_REGION(block, std::size_t{1} << shift);
  list.first = block->next;
  list.bytes -= std::size_t{1} << shift;
  return block;
}

struct EmptyAtThreadExit {
  ~EmptyAtThreadExit() {
    cache.ended = true;
    for (std::size_t shift = kSmallestShift; shift <= kLargestShift; ++shift) {
      FreeList& list = cache.lists[shift - kSmallestShift];
      while (list.first != nullptr) ::operator delete(pop(list, shift));
    }
  }
};

std::size_t shift_for(std::size_t size) {
  return std::bit_width(std::max(size, std::size_t{1} << kSmallestShift) - 1);
}

}  // namespace

void* allocate_block(std::size_t size) {
  const std::size_t shift = shift_for(size);
  if (shift > kLargestShift) return ::operator new(size);
  FreeList& list = cache.lists[shift - kSmallestShift];
  return list.first != nullptr ? pop(list, shift) : ::operator new (std::size_t{1} << shift);
}

void free_block(void* block, std::size_t size) noexcept {
  const std::size_t shift = shift_for(size);
  Cache& own = cache;
  if (shift > kLargestShift || own.ended || own.lists[shift - kSmallestShift].bytes >= kBytesPerClass) {
    return ::operator delete(block);
  }
  if (!own.in_use) {
    own.in_use = true;
    thread_local const EmptyAtThreadExit cleanup;
  }
  FreeList& list = own.lists[shift - kSmallestShift];
  list.first = ::new (block) FreeBlock{list.first};
  list.bytes += std::size_t{1} << shift;
  // The link stays readable, or the leak checker would not follow it.
  ASAN_POISON_MEMORY_REGION(list.first + 1, (std::size_t{1} << shift) - sizeof(FreeBlock));
}

}  // namespace tensorway::detail
