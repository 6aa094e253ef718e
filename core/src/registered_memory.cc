#include "tensorway/backend/registered_memory.h"

#include <pthread.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "tensorway/backend/attempt.h"
#include "tensorway/backend/process.h"

namespace tensorway {
namespace {

/// Its mutex also guards the members of every `RegisteredMemory`.
struct Registrations {
  struct Entry {
    std::size_t size;
    std::shared_ptr<RegisteredMemory> memory;
  };

  std::mutex mutex;
  /// By address, which is unique across devices. They may overlap.
  std::multimap<std::uintptr_t, Entry> buffers;
  /// No entry has more bytes, which bounds the search in `find`.
  std::size_t longest = 0;
};

/// Never destroyed. A forked child has no device memory.
Registrations* registrations = [] {
  pthread_atfork(nullptr, nullptr, [] { registrations = new Registrations; });
  return new Registrations;
}();

}  // namespace

std::shared_ptr<void> RegisteredMemory::declare(std::span<const Buffer> buffers) {
  const auto memory = std::make_shared<RegisteredMemory>();
  std::ranges::copy_if(buffers, std::back_inserter(memory->buffers_), [](const Buffer& buffer) {
    return !buffer.device.is_cpu() && buffer.size > 0 && buffer.owner.use_count() > 0;
  });
  if (memory->buffers_.empty()) return nullptr;
  std::shared_ptr<void> registration(memory.get(), [memory, generation = fork_generation()](void* /*same*/) {
    if (generation == fork_generation()) memory->unregister();
  });
  const std::lock_guard lock(registrations->mutex);
  for (const Buffer& buffer : memory->buffers_) {
    registrations->buffers.insert({reinterpret_cast<std::uintptr_t>(buffer.data), {buffer.size, memory}});
    registrations->longest = std::max(registrations->longest, buffer.size);
  }
  return registration;
}

std::shared_ptr<RegisteredMemory> RegisteredMemory::find(const void* data, std::size_t size) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::lock_guard lock(registrations->mutex);
  for (auto place = registrations->buffers.upper_bound(address); place != registrations->buffers.begin();) {
    const auto& [start, entry] = *--place;
    if (address - start >= registrations->longest) break;
    if (size <= entry.size && address - start <= entry.size - size) return entry.memory;
  }
  return nullptr;
}

bool RegisteredMemory::on_unregister(const std::shared_ptr<std::function<void()>>& listener) {
  const std::lock_guard lock(registrations->mutex);
  std::erase_if(listeners_, [](const auto& other) { return other.expired(); });
  if (!unregistered_) listeners_.push_back(listener);
  return !unregistered_;
}

void RegisteredMemory::unregister() {
  std::unique_lock lock(registrations->mutex);
  unregistered_ = true;
  for (const Buffer& buffer : buffers_) {
    auto [place, end] = registrations->buffers.equal_range(reinterpret_cast<std::uintptr_t>(buffer.data));
    while (place != end)
      place = place->second.memory.get() == this ? registrations->buffers.erase(place) : std::next(place);
  }
  if (registrations->buffers.empty()) registrations->longest = 0;
  const auto listeners = std::exchange(listeners_, {});
  lock.unlock();
  for (const auto& listener : listeners) {
    if (const auto call = listener.lock()) attempt(ErrorKind::kInvalidArgument, *call);
  }
}

}  // namespace tensorway
