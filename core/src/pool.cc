#include "tensorway/detail/pool.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <utility>

namespace tensorway::detail {
namespace {

/// Block sizes are the powers of two from `1 << kMinShift` to `1 << kMaxShift` bytes.
constexpr std::size_t kMinShift = 5;
constexpr std::size_t kMaxShift = 17;
constexpr std::size_t kClasses = kMaxShift - kMinShift + 1;

constexpr std::size_t blocks_per_batch(std::size_t shift) {
  return std::min<std::size_t>(8, std::size_t{1} << (kMaxShift - shift));
}

struct FreeBlock {
  FreeBlock* next;
};

/// One thread's blocks of one size: a batch that it is using up or filling, and perhaps a full one.
struct FreeList {
  FreeBlock* open;
  /// How many more blocks `open` takes. 0 also before the first use, and once the thread is ending.
  std::size_t room;
  FreeBlock* full;
};

// Trivially destructible, because blocks are still freed while the thread's other objects are destroyed.
struct Cache {
  std::array<FreeList, kClasses> lists;
  bool ended;
};
thread_local Cache cache{};

/// Full batches on their way from threads that mostly free to threads that mostly allocate. It has no lock
/// that a fork could leave locked.
std::array<std::array<std::atomic<FreeBlock*>, 32>, kClasses> depot{};

void delete_batch(FreeBlock* batch) {
  while (batch != nullptr) ::operator delete(std::exchange(batch, batch->next));
}

void push_to_depot(FreeBlock* batch, std::size_t shift) {
  for (std::atomic<FreeBlock*>& slot : depot[shift - kMinShift]) {
    FreeBlock* empty = nullptr;
    if (slot.load(std::memory_order_relaxed) == nullptr && slot.compare_exchange_strong(empty, batch)) return;
  }
  delete_batch(batch);
}

FreeBlock* pop_from_depot(std::size_t shift) {
  for (std::atomic<FreeBlock*>& slot : depot[shift - kMinShift]) {
    if (slot.load(std::memory_order_relaxed) == nullptr) continue;
    if (FreeBlock* batch = slot.exchange(nullptr)) return batch;
  }
  return nullptr;
}

struct EmptyAtThreadExit {
  ~EmptyAtThreadExit() {
    cache.ended = true;
    for (const FreeList& list : std::exchange(cache.lists, {}))
      std::ranges::for_each(std::array{list.open, list.full}, delete_batch);
  }
};

/// Returns false once the thread is ending. Until then, it sees to it that the cache is emptied at that time.
bool may_cache() {
  if (cache.ended) return false;
  thread_local const EmptyAtThreadExit cleanup;
  return true;
}

/// For a list without an open batch. Returns whether it has one now.
[[gnu::noinline]] bool refill(FreeList& list, std::size_t shift) {
  if (!may_cache()) return false;
  list.open = list.full != nullptr ? std::exchange(list.full, nullptr) : pop_from_depot(shift);
  if (list.open != nullptr) list.room = 0;
  return list.open != nullptr;
}

/// For a list without room. Returns whether it has some now.
[[gnu::noinline]] bool make_room(FreeList& list, std::size_t shift) {
  if (!may_cache()) return false;
  if (list.full != nullptr) push_to_depot(list.full, shift);
  list = {nullptr, blocks_per_batch(shift), list.open};
  return true;
}

FreeList& list_for(std::size_t shift) {
  FreeList* list = &cache.lists[shift - kMinShift];
  // Hides where the pointer came from. GCC would call `__tls_get_addr` again for each use of it.
  asm("" : "+r"(list));
  return *list;
}

std::size_t shift_for(std::size_t size) {
  return std::bit_width(std::max(size, std::size_t{1} << kMinShift) - 1);
}

}  // namespace

void* allocate_block(std::size_t size) {
  const std::size_t shift = shift_for(size);
  if (shift > kMaxShift) return ::operator new(size);
  FreeList& list = list_for(shift);
  if (list.open == nullptr && !refill(list, shift)) return ::operator new (std::size_t{1} << shift);
  ++list.room;
  ASAN_UNPOISON_MEMORY_REGION(list.open, size);
  return std::exchange(list.open, list.open->next);
}

void free_block(void* block, std::size_t size) noexcept {
  const std::size_t shift = shift_for(size);
  if (shift > kMaxShift) return ::operator delete(block);
  FreeList& list = list_for(shift);
  if (list.room == 0 && !make_room(list, shift)) return ::operator delete(block);
  list.open = ::new (block) FreeBlock{list.open};
  --list.room;
  // The link stays readable, or the leak checker would not follow it.
  ASAN_POISON_MEMORY_REGION(list.open + 1, (std::size_t{1} << shift) - sizeof(FreeBlock));
}

}  // namespace tensorway::detail
