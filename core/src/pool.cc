#include "tensorway/detail/pool.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <new>
#include <utility>

namespace tensorway::detail {
namespace {

constexpr std::size_t kSmallestShift = 5;
constexpr std::size_t kLargestShift = 17;
constexpr std::size_t kClasses = kLargestShift - kSmallestShift + 1;

constexpr std::size_t blocks_per_batch(std::size_t shift) {
  return std::min<std::size_t>(8, std::size_t{1} << (kLargestShift - shift));
}

struct FreeBlock {
  FreeBlock* next;
};

/// One thread's blocks of one size: a batch that it is using up or filling, and perhaps a full one.
struct Shelf {
  FreeBlock* open;
  std::size_t count;
  FreeBlock* full;
};

// Trivially destructible, because blocks are still freed while the thread's other objects are destroyed.
struct Cache {
  std::array<Shelf, kClasses> shelves;
  bool in_use;
  bool ended;
};
thread_local Cache cache{};

/// Full batches on their way from threads that mostly free to threads that mostly allocate. It has no lock
/// that a fork could leave locked.
std::array<std::array<std::atomic<FreeBlock*>, 32>, kClasses> depot{};

void hand_in(FreeBlock* batch, std::size_t shift) {
  for (std::atomic<FreeBlock*>& slot : depot[shift - kSmallestShift]) {
    FreeBlock* empty = nullptr;
    if (slot.load(std::memory_order_relaxed) == nullptr && slot.compare_exchange_strong(empty, batch)) return;
  }
  while (batch != nullptr) ::operator delete(std::exchange(batch, batch->next));
}

FreeBlock* take_out(std::size_t shift) {
  for (std::atomic<FreeBlock*>& slot : depot[shift - kSmallestShift]) {
    if (slot.load(std::memory_order_relaxed) == nullptr) continue;
    if (FreeBlock* batch = slot.exchange(nullptr)) return batch;
  }
  return nullptr;
}

struct EmptyAtThreadExit {
  ~EmptyAtThreadExit() {
    cache.ended = true;
    for (Shelf& shelf : cache.shelves) {
      for (FreeBlock* batch : {shelf.open, shelf.full}) {
        while (batch != nullptr) ::operator delete(std::exchange(batch, batch->next));
      }
    }
  }
};

/// Null for a size that is not pooled, and once the thread is ending.
Shelf* shelf_for(std::size_t shift) {
  Cache& own = cache;
  if (shift > kLargestShift || own.ended) return nullptr;
  if (!own.in_use) {
    own.in_use = true;
    thread_local const EmptyAtThreadExit cleanup;
  }
  return &own.shelves[shift - kSmallestShift];
}

std::size_t shift_for(std::size_t size) {
  return std::bit_width(std::max(size, std::size_t{1} << kSmallestShift) - 1);
}

}  // namespace

void* allocate_block(std::size_t size) {
  const std::size_t shift = shift_for(size);
  if (shift > kLargestShift) return ::operator new(size);
  Shelf* shelf = shelf_for(shift);
  if (shelf != nullptr && shelf->open == nullptr) {
    shelf->open = shelf->full != nullptr ? std::exchange(shelf->full, nullptr) : take_out(shift);
    shelf->count = shelf->open != nullptr ? blocks_per_batch(shift) : 0;
  }
  if (shelf == nullptr || shelf->open == nullptr) return ::operator new (std::size_t{1} << shift);
  --shelf->count;
  ASAN_UNPOISON_MEMORY_REGION(shelf->open, size);
  return std::exchange(shelf->open, shelf->open->next);
}

void free_block(void* block, std::size_t size) noexcept {
  const std::size_t shift = shift_for(size);
  Shelf* shelf = shelf_for(shift);
  if (shelf == nullptr) return ::operator delete(block);
  if (shelf->count == blocks_per_batch(shift)) {
    if (shelf->full != nullptr) hand_in(shelf->full, shift);
    *shelf = {nullptr, 0, shelf->open};
  }
  shelf->open = ::new (block) FreeBlock{shelf->open};
  ++shelf->count;
  // The link stays readable, or the leak checker would not follow it.
  ASAN_POISON_MEMORY_REGION(shelf->open + 1, (std::size_t{1} << shift) - sizeof(FreeBlock));
}

}  // namespace tensorway::detail
