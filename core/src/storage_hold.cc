#include "tensorway/detail/storage_hold.h"

#include <pthread.h>

#include <mutex>

#include "tensorway/detail/pool.h"

namespace tensorway::detail {
namespace {

/// A storage and one of the allocations that it has had.
using HeldKey = std::pair<StoragePointer*, void*>;

/// One for the process, since every context and both Python extensions may hold the same storage.
struct HeldAllocations {
  struct Entry {
    StoragePointer taken{};
    std::size_t holds = 0;
  };

  std::mutex mutex;
  Map<HeldKey, Entry> entries;
};

/// Never destroyed: threads may still release buffers while the process exits.
HeldAllocations& held = *new HeldAllocations;

[[maybe_unused]] const int kHoldForkHooks =
    pthread_atfork([] { held.mutex.lock(); }, [] { held.mutex.unlock(); }, [] { held.mutex.unlock(); });

/// The deleter of a hold.
struct StorageHold {
  [[nodiscard]] bool moved() const { return std::atomic_ref(key.first->data).load() != key.second; }

  void operator()(void* /*data*/) const {
    if (!has_allocation) return;
    std::unique_lock lock(held.mutex);
    const auto entry = held.entries.find(key);
    if (--entry->second.holds > 0) return;
    const StoragePointer taken = entry->second.taken;
    held.entries.erase(entry);
    // Torch takes no lock to move a storage. If it does so at this very moment, it overwrites what is given
    // back or makes the exchange fail: the allocation is then never freed, or freed here, but never twice.
    void* none = nullptr;
    if (!moved() && std::atomic_ref(key.first->context).compare_exchange_strong(none, taken.context)) return;
    // The storage still uses it, under another deleter, as after torch has shared it through CUDA IPC.
    // Nothing tells when that use ends, so the allocation stays.
    if (!moved()) return;
    lock.unlock();
    if (taken.context != nullptr) taken.deleter(taken.context);
  }

  HeldKey key;
  std::shared_ptr<void> storage;
  VersionCounter* version;
  bool has_allocation;
};

}  // namespace

std::shared_ptr<void> hold_storage(StoragePointer& pointer, std::shared_ptr<void> storage,
                                   VersionCounter* version) {
  const HeldKey key(&pointer, pointer.data);
  std::unique_lock lock(held.mutex);
  HeldAllocations::Entry& entry = held.entries[key];
  if (entry.holds++ == 0)
    entry.taken = {pointer.data, pointer.deleter, std::atomic_ref(pointer.context).exchange(nullptr)};
  lock.unlock();
  return {&pointer, StorageHold{key, std::move(storage), version, true}, PoolAllocator<StorageHold>()};
}

std::shared_ptr<void> watch_storage(StoragePointer& pointer, std::shared_ptr<void> storage,
                                    VersionCounter* version) {
  return {&pointer, StorageHold{{&pointer, pointer.data}, std::move(storage), version, false},
          PoolAllocator<StorageHold>()};
}

bool storage_has_moved(const std::shared_ptr<void>& owner) {
  const auto* hold = std::get_deleter<StorageHold>(owner);
  return hold != nullptr && hold->moved();
}

void note_write(const std::shared_ptr<void>& owner) {
  const auto* hold = std::get_deleter<StorageHold>(owner);
  if (hold != nullptr && hold->version != nullptr) ++*hold->version;
}

}  // namespace tensorway::detail
