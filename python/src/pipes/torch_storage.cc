#include "torch_storage.h"

#include <pybind11/stl.h>

#include "memory.h"
#include "tensorway/detail/storage_hold.h"

namespace tensorway::python {
namespace {

/// The offset in bytes of the `DataPtr` in a `StorageImpl`, after the vtable's pointer and the reference
/// counts.
constexpr std::uintptr_t kDataPtrOffset = 16;

/// A torch storage: the address of its `StorageImpl`, that of its bytes, and whether those are shared memory.
using StorageFields = std::tuple<std::uintptr_t, std::uintptr_t, bool>;

/// A buffer of `size` bytes at `address`, which lie in `storage`. `owner` keeps that alive, and the version
/// counter at `version` unless that is 0.
Buffer hold_tensor(std::uintptr_t address, std::size_t size, Gpu gpu, std::uintptr_t stream,
                   const StorageFields& storage, std::uintptr_t version, py::handle owner) {
  const auto& [impl, data, shared] = storage;
  detail::StoragePointer& pointer = *pointer_at<detail::StoragePointer>(impl + kDataPtrOffset);
  if (pointer.data != pointer_at(data)) {
    throw InvalidArgument(
        "its memory cannot be held, because this release of torch lays out a storage in an unknown way; "
        "install a release that tensorway's docs/install.md lists");
  }
  const auto hold = shared ? detail::watch_storage : detail::hold_storage;
  return {pointer_at(address),
          size,
          hold(pointer, owner_of(owner), pointer_at<detail::VersionCounter>(version)),
          cuda_or_cpu(gpu),
          {pointer_at(stream)}};
}

}  // namespace

void note_writes(const py::list& buffers) {
  for (const py::handle buffer : buffers) detail::note_write(buffer.cast<const Buffer&>().owner);
}

void bind_torch_storage(py::module_& module) {
  module.def("hold_tensor", hold_tensor);
  module.def("word_at", [](std::uintptr_t address) { return *pointer_at<std::uintptr_t>(address); });
  module.def("note_writes", note_writes);
}

}  // namespace tensorway::python
