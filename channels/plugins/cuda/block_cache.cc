#include "block_cache.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "tensorway/backend/background.h"

namespace tensorway::cuda {
namespace {

/// Eight sizes between two powers of two, so that at most an eighth is wasted.
std::size_t rounded(std::size_t size) {
  const std::size_t step = std::max<std::size_t>(std::bit_floor(size) / 8, 512);
  if (size > SIZE_MAX - step) throw Overloaded("no device has that much memory");
  return (size + step - 1) / step * step;
}

}  // namespace

bool BlockCache::Idle::unused() const { return std::ranges::all_of(last_uses, &Event::done); }

void* BlockCache::allocate(std::size_t size) {
  const Gpu::Scope scope(gpu_);
  void* host_block = nullptr;
  CUdeviceptr device_block = 0;
  pinned_ ? check(cuMemHostAlloc(&host_block, size, CU_MEMHOSTALLOC_PORTABLE), "cuMemHostAlloc")
          : check(cuMemAlloc(&device_block, size), "cuMemAlloc");
  return pinned_ ? host_block : pointer_to(device_block);
}

void* BlockCache::take(std::size_t size) {
  size = rounded(size);
  {
    const std::lock_guard lock(mutex_);
    std::vector<Idle>& list = free_lists_[size];
    for (std::size_t index = list.size(); index-- > 0;) {
      if (!list[index].unused()) continue;
      void* block = list[index].block;
      list.erase(list.begin() + static_cast<std::ptrdiff_t>(index));
      idle_bytes_ -= size;
      return block;
    }
  }
  try {
    return allocate(size);
  } catch (const Overloaded&) {
    trim(0);
    return allocate(size);
  }
}

void BlockCache::give_back(void* block, std::size_t size, std::vector<std::shared_ptr<Event>> last_uses) {
  add_idle(rounded(size), {block, rounded(size), std::move(last_uses)});
}

void BlockCache::retire(void* block, std::size_t size) { add_idle(kRetired, {block, rounded(size), {}}); }

void BlockCache::add_idle(std::size_t key, Idle idle) {
  const std::lock_guard lock(mutex_);
  // A retired block counts as at least 1/4096 of the limit, so that small ones cannot pile up.
  if (key == kRetired) idle.size = std::max(idle.size, most_idle_bytes_ / 4096);
  idle_bytes_ += idle.size;
  free_lists_[key].push_back(std::move(idle));
  if (idle_bytes_ <= most_idle_bytes_ || std::exchange(trim_due_, true)) return;
  run_in_background(gpu_.device, [this] {
    trim(most_idle_bytes_ / 2);
    const std::lock_guard again(mutex_);
    trim_due_ = idle_bytes_ > most_idle_bytes_;
    return !trim_due_;
  });
}

bool BlockCache::trim(std::size_t keep) {
  const std::lock_guard alone(freeing_);
  std::vector<void*> unwanted;
  std::unique_lock lock(mutex_);
  for (auto& entry : free_lists_) {
    std::erase_if(entry.second, [&](const Idle& idle) {
      if ((idle_bytes_ <= keep && entry.first != kRetired) || !idle.unused()) return false;
      unwanted.push_back(idle.block);
      idle_bytes_ -= idle.size;
      return true;
    });
  }
  const bool enough = idle_bytes_ <= keep;
  lock.unlock();
  for (void* block : unwanted) {
    const Gpu::Scope scope(gpu_);
    pinned_ ? check(cuMemFreeHost(block), "cuMemFreeHost") : check(cuMemFree(address_of(block)), "cuMemFree");
  }
  return enough;
}

bool BlockCache::empty() {
  const std::unique_lock alone(freeing_, std::try_to_lock);
  const std::lock_guard lock(mutex_);
  return alone && idle_bytes_ == 0;
}

}  // namespace tensorway::cuda
