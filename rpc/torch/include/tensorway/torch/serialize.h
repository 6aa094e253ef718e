#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace tensorway::rpc {

struct Deserialized {
  std::string payload;
  std::vector<at::Tensor> tensors;
};

/// One versioned byte string, which every later release reads. Tensors are taken as `attach_tensors` takes
/// them, so a view is stored without its base; those on a device are each copied to the CPU, and stay there.
/// Throws `InvalidArgument` for a tensor that cannot be sent.
std::string wire_serialize(std::string_view payload, std::span<const at::Tensor> tensors);

/// The result shares no memory with `bytes`. Throws `InvalidMessage` if they are cut short, inconsistent or
/// from a later release.
Deserialized wire_deserialize(std::string_view bytes);

}  // namespace tensorway::rpc
