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
  std::size_t count;
  FreeBlock* full;
};

// Trivially destructible, because blocks are still freed while the thread's other objects are destroyed.
struct Cache {
  std::array<FreeList, kClasses> lists;
  bool in_use;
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
    for (const FreeList& list : cache.lists)
      std::ranges::for_each(std::array{list.open, list.full}, delete_batch);
  }
};

/// Null for a size that is not pooled, and once the thread is ending.
FreeList* list_for(std::size_t shift) {
  Cache& own = cache;
  if (shift > kMaxShift || own.ended) return nullptr;
  if (!own.in_use) {
    own.in_use = true;
    thread_local const EmptyAtThreadExit cleanup;
  }
  return &own.lists[shift - kMinShift];
}

std::size_t shift_for(std::size_t size) {
  return std::bit_width(std::max(size, std::size_t{1} << kMinShift) - 1);
}

}  // namespace

void* allocate_block(std::size_t size) {
  const std::size_t shift = shift_for(size);
  if (shift > kMaxShift) return ::operator new(size);
  FreeList* list = list_for(shift);
  if (list != nullptr && list->open == nullptr) {
    list->open = list->full != nullptr ? std::exchange(list->full, nullptr) : pop_from_depot(shift);
    list->count = list->open != nullptr ? blocks_per_batch(shift) : 0;
  }
  if (list == nullptr || list->open == nullptr) return ::operator new (std::size_t{1} << shift);
  --list->count;
  ASAN_UNPOISON_MEMORY_REGION(list->open, size);
  return std::exchange(list->open, list->open->next);
}

void free_block(void* block, std::size_t size) noexcept {
  const std::size_t shift = shift_for(size);
  FreeList* list = list_for(shift);
  if (list == nullptr) return ::operator delete(block);
  if (list->count == blocks_per_batch(shift)) {
    if (list->full != nullptr) push_to_depot(list->full, shift);
    *list = {nullptr, 0, list->open};
  }
  list->open = ::new (block) FreeBlock{list->open};
  ++list->count;
  // The link stays readable, or the leak checker would not follow it.
  ASAN_POISON_MEMORY_REGION(list->open + 1, (std::size_t{1} << shift) - sizeof(FreeBlock));
}

}  // namespace tensorway::detail
