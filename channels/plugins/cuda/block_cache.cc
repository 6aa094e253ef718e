#include "block_cache.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "tensorway/error.h"

namespace tensorway::cuda {
namespace {

/// Eight sizes between two powers of two, so that at most an eighth is wasted.
std::size_t rounded(std::size_t size) {
  const std::size_t step = std::max<std::size_t>(std::bit_floor(size) / 8, 512);
  if (size > SIZE_MAX - step) throw Overloaded("no device has that much memory");
  return (size + step - 1) / step * step;
}

}  // namespace

void* BlockCache::take(std::size_t size) {
  size = rounded(size);
  bool crowded = false;
  {
    const std::lock_guard lock(mutex_);
    std::vector<Idle>& shelf = shelves_[size];
    for (std::size_t index = shelf.size(); index-- > 0;) {
      if (!std::ranges::all_of(shelf[index].last_uses, &Event::done)) continue;
      void* block = shelf[index].block;
      shelf.erase(shelf.begin() + static_cast<std::ptrdiff_t>(index));
      idle_bytes_ -= size;
      return block;
    }
    crowded = idle_bytes_ > source_.most_idle;
  }
  if (crowded) free_idle();
  try {
    return source_.allocate(size);
  } catch (const Overloaded&) {
    free_idle();
    return source_.allocate(size);
  }
}

void BlockCache::give_back(void* block, std::size_t size, std::vector<std::shared_ptr<Event>> last_uses) {
  size = rounded(size);
  const std::lock_guard lock(mutex_);
  shelves_[size].push_back({block, std::move(last_uses)});
  idle_bytes_ += size;
}

void BlockCache::free_idle() {
  std::vector<void*> unused;
  {
    const std::lock_guard lock(mutex_);
    for (auto& entry : shelves_) {
      std::erase_if(entry.second, [&](const Idle& idle) {
        if (!std::ranges::all_of(idle.last_uses, &Event::done)) return false;
        unused.push_back(idle.block);
        idle_bytes_ -= entry.first;
        return true;
      });
    }
  }
  for (void* block : unused) source_.free(block);
}

}  // namespace tensorway::cuda
