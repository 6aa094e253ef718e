#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Storage.h>

#include "tensorway/buffer.h"

// A device's storage travels inside the owner of its buffer, and is never wrapped in another one: a caching
// allocator ignores `record_stream` on a data pointer that it has not made itself.

namespace tensorway::rpc::detail {

/// The storages of a tensor of any layout. None for a tensor that Python dispatches, whose memory is in other
/// tensors.
std::vector<c10::Storage> storages_of(const at::Tensor& tensor);

/// A buffer for all of a device storage, with the current stream. Its owner also keeps `hold`.
Buffer buffer_of(c10::Storage storage, std::shared_ptr<void> hold = nullptr);

/// The storage that a device's buffer lies in. Throws `InvalidArgument` if the memory is not torch's.
const c10::Storage& storage_of(const Buffer& buffer);

/// The same, made ready for use on the current stream. An empty buffer gets a new one.
c10::Storage storage_for_use(const Buffer& buffer);

}  // namespace tensorway::rpc::detail
