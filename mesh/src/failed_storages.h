#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <mutex>
#include <string>
#include <unordered_map>

namespace tensorway::mesh {

/// The memory that a failed command was to write, which all its views and borrows share. Any thread may use
/// it.
class FailedStorages {
 public:
  /// `cause` is for a write that the controller does not know of. Each command that uses the memory reports
  /// it.
  void add(const at::Tensor& tensor, std::string cause = {}) {
    const std::lock_guard lock(mutex_);
    std::erase_if(storages_, [](const auto& entry) { return entry.second.storage.expired(); });
    storages_.emplace(tensor.storage().unsafeGetStorageImpl(),
                      Entry{tensor.storage().getWeakStorageImpl(), std::move(cause)});
    any_ = true;
  }

  /// Its cause, if it is spoiled.
  std::optional<std::string> find(const at::Tensor& tensor) {
    if (!any_ || !tensor.defined()) return std::nullopt;
    const std::lock_guard lock(mutex_);
    const auto found = storages_.find(tensor.storage().unsafeGetStorageImpl());
    return found != storages_.end() ? std::optional(found->second.cause) : std::nullopt;
  }

 private:
  struct Entry {
    /// Keeps the address from being used again.
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;
    std::string cause;
  };

  std::atomic<bool> any_ = false;
  std::mutex mutex_;
  std::unordered_map<const c10::StorageImpl*, Entry> storages_;
};

}  // namespace tensorway::mesh
