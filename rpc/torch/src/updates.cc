#include "tensorway/torch/detail/updates.h"

#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <unordered_map>
#include <unordered_set>

namespace tensorway::rpc::detail {
namespace {

/// The process-wide state of the locks. Its mutex is never held for long, nor while waiting for the GIL.
struct UpdateState {
  std::mutex mutex;
  std::condition_variable changed;
  std::unordered_map<const c10::TensorImpl*, std::thread::id> locked_by;

  /// How many updates `updater` is in.
  std::size_t depth = 0;
  std::thread::id updater;
  std::unordered_set<const c10::StorageImpl*> written;
  std::vector<const ParameterRead*> readers;
  std::size_t waiting_readers = 0;
  std::unordered_set<c10::Stream> reading_streams;
};

/// Never destroyed, since threads may outlast `exit`. A forked child starts afresh.
UpdateState* updates = [] {
  pthread_atfork(nullptr, nullptr, [] { updates = new UpdateState; });
  return new UpdateState;
}();

void (*wait_for_update)(c10::function_ref<void()>) = [](c10::function_ref<void()> wait) { wait(); };

bool reads_written(const ParameterRead* reader) {
  return std::ranges::any_of(
      reader->storages, [](const c10::StorageImpl* storage) { return updates->written.contains(storage); });
}

bool is_free(const at::Tensor& leaf, std::thread::id thread) {
  const auto found = updates->locked_by.find(leaf.unsafeGetTensorImpl());
  return found == updates->locked_by.end() || found->second == thread;
}

}  // namespace

bool GradLock::try_add(const at::Tensor& leaf) {
  const std::lock_guard lock(updates->mutex);
  if (!is_free(leaf, thread_)) return false;
  if (updates->locked_by.emplace(leaf.unsafeGetTensorImpl(), thread_).second)
    leaves_.push_back(leaf.unsafeGetTensorImpl());
  return true;
}

void GradLock::add_all(std::span<const at::Tensor> leaves) {
  std::unique_lock lock(updates->mutex);
  updates->changed.wait(lock, [&] {
    return std::ranges::all_of(leaves, [this](const at::Tensor& leaf) { return is_free(leaf, thread_); });
  });
  for (const at::Tensor& leaf : leaves) {
    if (updates->locked_by.emplace(leaf.unsafeGetTensorImpl(), thread_).second)
      leaves_.push_back(leaf.unsafeGetTensorImpl());
  }
}

void GradLock::release(const at::Tensor& leaf) {
  const std::lock_guard lock(updates->mutex);
  // It is mostly one of the latest.
  const auto found = std::find(leaves_.rbegin(), leaves_.rend(), leaf.unsafeGetTensorImpl());
  if (found == leaves_.rend()) return;
  updates->locked_by.erase(*found);
  leaves_.erase(std::next(found).base());
  updates->changed.notify_all();
}

void GradLock::release_all() {
  if (leaves_.empty()) return;
  const std::lock_guard lock(updates->mutex);
  for (const c10::TensorImpl* leaf : std::exchange(leaves_, {})) updates->locked_by.erase(leaf);
  updates->changed.notify_all();
}

ParameterUpdate::ParameterUpdate(std::span<const at::Tensor> parameters) {
  gradients_.add_all(parameters);
  std::unordered_set<c10::Stream> streams;
  {
    std::unique_lock lock(updates->mutex);
    // Let readers that waited for the last update go first, or back-to-back steps would starve them.
    updates->changed.wait(lock, [] { return updates->depth > 0 || updates->waiting_readers == 0; });
    ++updates->depth;
    updates->updater = std::this_thread::get_id();
    for (const at::Tensor& parameter : parameters) {
      if (parameter.has_storage()) updates->written.insert(parameter.storage().unsafeGetStorageImpl());
    }
    updates->changed.wait(lock, [] { return std::ranges::none_of(updates->readers, reads_written); });
    streams.swap(updates->reading_streams);
  }
  try {
    for (const c10::Stream stream : streams) {
      const c10::DeviceGuard guard(stream.device());
      c10::Event copied(stream.device_type());
      copied.record(stream);
      copied.block(c10::impl::VirtualGuardImpl(stream.device_type()).getStream(stream.device()));
    }
  } catch (const c10::Error&) {
    // The device has failed, and the step reports that.
  }
}

ParameterUpdate::~ParameterUpdate() {
  const std::lock_guard lock(updates->mutex);
  if (--updates->depth == 0) updates->written.clear();
  updates->changed.notify_all();
}

ParameterRead::ParameterRead(std::span<const c10::StorageImpl* const> read) : storages(read) {
  {
    const std::lock_guard lock(updates->mutex);
    if (updates->depth == 0 || updates->updater == std::this_thread::get_id() || !reads_written(this)) {
      updates->readers.push_back(this);
      return;
    }
    ++updates->waiting_readers;
  }
  wait_for_update([this] {
    std::unique_lock lock(updates->mutex);
    updates->changed.wait(lock, [] { return updates->depth == 0; });
    updates->readers.push_back(this);
    --updates->waiting_readers;
    updates->changed.notify_all();
  });
}

ParameterRead::~ParameterRead() {
  const std::lock_guard lock(updates->mutex);
  std::erase(updates->readers, this);
  if (updates->depth > 0) updates->changed.notify_all();
}

void ParameterRead::note_stream(c10::Stream stream) {
  const std::lock_guard lock(updates->mutex);
  updates->reading_streams.insert(stream);
}

void ParameterRead::set_waiter(void (*waiter)(c10::function_ref<void()> wait)) { wait_for_update = waiter; }

}  // namespace tensorway::rpc::detail
