#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <mutex>
#include <string>
#include <unordered_map>

namespace tensorway::mesh {

/// The storages that a failed command was to write. Every view and borrow of one counts as poisoned. Any
/// thread may use it.
class FailedStorages {
 public:
  /// Give a `cause` if the controller does not know of the write. Then each command that uses the storage
  /// reports it as its own error.
  void add(const at::Tensor& tensor, std::string cause = {}) {
    const std::lock_guard lock(mutex_);
    std::erase_if(storages_, [](const auto& entry) { return entry.second.storage.expired(); });
    storages_.emplace(tensor.storage().unsafeGetStorageImpl(),
                      Entry{tensor.storage().getWeakStorageImpl(), std::move(cause)});
    any_ = true;
  }

  /// The cause, which may be empty, if the tensor's storage is listed.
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
