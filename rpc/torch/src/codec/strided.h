#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <span>
#include <vector>

#include "codec/send_buffers.h"
#include "common/wire.h"
#include "tensorway/torch/detail/tensor_layout.h"

namespace tensorway::rpc::detail {

/// A strided view of a storage. A tensor of any layout travels as a few of these.
struct Part : TensorLayout {
  explicit Part(const at::TensorBase& tensor);
  /// Elements `first` to `first + count` of a storage.
  Part(c10::Storage memory, c10::ScalarType type, std::int64_t first, std::int64_t count);

  c10::Storage storage;
};

/// Chooses the memory that travels, describes the parts in terms of it, and returns it. Throws
/// `InvalidArgument` for a part that reaches outside its storage.
std::vector<Buffer> write_parts(std::span<Part> parts, SendBuffers& send_buffers, wire::Writer& out);

std::vector<at::Tensor> read_parts(wire::Reader& in, std::span<const Buffer> buffers);

}  // namespace tensorway::rpc::detail
