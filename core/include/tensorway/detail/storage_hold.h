#pragma once

#include <memory>

// A reference to a torch storage does not keep its allocation: `resize_` and `share_memory_` free that and
// put in another. A hold takes the duty to free it away from the storage, and gives it back at the end.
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

/// An owner for buffers in the allocation that `pointer` has now. `storage` keeps `pointer` itself alive.
/// Any thread may make or drop one, and a storage may have several.
///
/// Not for a storage that is copied on write or lies in shared memory, whose `context` torch reads.
std::shared_ptr<void> hold_storage(StoragePointer& pointer, std::shared_ptr<void> storage);

/// Whether that is an owner from `hold_storage`, and its storage has another allocation by now.
bool storage_has_moved(const std::shared_ptr<void>& owner);

}  // namespace tensorway::detail
