#pragma once

#include <atomic>
#include <cstdint>
#include <memory>

// A reference to a torch storage does not keep its allocation: `resize_` and `share_memory_` free that and
// put in another. A hold takes the ownership of the allocation from the storage, and returns it at the end.
//
// It links nothing of torch's, so pipes can use it with whichever torch is loaded. It also leaves the deleter
// in place, unlike torch's own way of sharing an allocation, after which `record_stream` does nothing.

namespace tensorway::detail {

/// The start of a `c10::DataPtr`, which calls `deleter(context)` when it ends unless `context` is null.
struct StoragePointer {
  void* data;
  void (*deleter)(void*);
  void* context;
};

/// The count of writes to a tensor, by which autograd finds that a value which it saved has changed.
using VersionCounter = std::atomic<std::uint32_t>;

/// An owner for buffers in the allocation that `pointer` has now. `storage` keeps `pointer` itself alive, and
/// `version` if there is one. Any thread may make or drop one, and a storage may have several.
///
/// Not for a storage that is copied on write or lies in shared memory, whose `context` torch reads.
std::shared_ptr<void> hold_storage(StoragePointer& pointer, std::shared_ptr<void> storage,
                                   VersionCounter* version = nullptr);

/// The same for a storage in shared memory. It leaves the allocation to the storage, so the caller must see
/// to it that the storage cannot be resized.
std::shared_ptr<void> watch_storage(StoragePointer& pointer, std::shared_ptr<void> storage,
                                    VersionCounter* version = nullptr);

/// Whether `owner` came from one of those two functions, and its storage has another allocation by now.
bool storage_has_moved(const std::shared_ptr<void>& owner);

/// Bumps the version that such an owner has; does nothing for any other. It takes no lock.
///
/// Call it before the first byte is written, for the graphs that were recorded earlier, and again between the
/// last byte and the result, for those that were recorded meanwhile.
void note_write(const std::shared_ptr<void>& owner);

}  // namespace tensorway::detail
