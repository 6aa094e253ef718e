#include "tensorway/backend/long_lived.h"

#include <pthread.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "tensorway/backend/attempt.h"
#include "tensorway/backend/process.h"

namespace tensorway {
namespace {

/// Its mutex also owns what can change in a `LongLived`.
struct Declarations {
  struct Entry {
    std::size_t size;
    std::shared_ptr<LongLived> memory;
  };

  std::mutex mutex;
  /// By address, which is unique across devices. They may overlap.
  std::multimap<std::uintptr_t, Entry> buffers;
  /// No entry is longer.
  std::size_t longest = 0;
};

/// Never destroyed. A forked child has no device memory.
Declarations* declarations = [] {
  pthread_atfork(nullptr, nullptr, [] { declarations = new Declarations; });
  return new Declarations;
}();

}  // namespace

std::shared_ptr<void> LongLived::declare(std::span<const Buffer> buffers) {
  const auto memory = std::make_shared<LongLived>();
  std::ranges::copy_if(buffers, std::back_inserter(memory->buffers_), [](const Buffer& buffer) {
    return !buffer.device.is_cpu() && buffer.size > 0 && buffer.owner.use_count() > 0;
  });
  if (memory->buffers_.empty()) return nullptr;
  std::shared_ptr<void> promise(memory.get(), [memory, generation = fork_generation()](void* /*same*/) {
    if (generation == fork_generation()) memory->withdraw();
  });
  const std::lock_guard lock(declarations->mutex);
  for (const Buffer& buffer : memory->buffers_) {
    declarations->buffers.insert({reinterpret_cast<std::uintptr_t>(buffer.data), {buffer.size, memory}});
    declarations->longest = std::max(declarations->longest, buffer.size);
  }
  return promise;
}

std::shared_ptr<LongLived> LongLived::find(const void* data, std::size_t size) {
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::lock_guard lock(declarations->mutex);
  for (auto place = declarations->buffers.upper_bound(address); place != declarations->buffers.begin();) {
    const auto& [start, entry] = *--place;
    if (address - start >= declarations->longest) break;
    if (size <= entry.size && address - start <= entry.size - size) return entry.memory;
  }
  return nullptr;
}

bool LongLived::on_withdrawal(const std::shared_ptr<std::function<void()>>& listener) {
  const std::lock_guard lock(declarations->mutex);
  std::erase_if(listeners_, [](const auto& other) { return other.expired(); });
  if (!withdrawn_) listeners_.push_back(listener);
  return !withdrawn_;
}

void LongLived::withdraw() {
  std::unique_lock lock(declarations->mutex);
  withdrawn_ = true;
  for (const Buffer& buffer : buffers_) {
    auto [place, end] = declarations->buffers.equal_range(reinterpret_cast<std::uintptr_t>(buffer.data));
    while (place != end)
      place = place->second.memory.get() == this ? declarations->buffers.erase(place) : std::next(place);
  }
  if (declarations->buffers.empty()) declarations->longest = 0;
  const auto listeners = std::exchange(listeners_, {});
  lock.unlock();
  for (const auto& listener : listeners) {
    if (const auto call = listener.lock()) attempt(ErrorKind::kInvalidArgument, *call);
  }
}

}  // namespace tensorway
