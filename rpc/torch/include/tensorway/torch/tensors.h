#pragma once

#include <ATen/core/Tensor.h>

#include <span>
#include <string_view>
#include <vector>

#include "tensorway/rpc/message.h"

namespace tensorway::rpc {

/// Appends a description of `tensors` to the payload and makes their memory the message's buffers, of which
/// it must have none yet. Throws `InvalidArgument` for a tensor that cannot be sent, and then changes
/// nothing.
///
/// Tensors that share elements arrive sharing them. A view travels uncopied and with its strides, unless
/// more than 4 KiB of its base lie between its elements: then it is packed, in the same order of dimensions.
/// Nothing else is copied, so write no tensor before the message's release. Its memory lasts until then, even
/// if its storage is resized.
///
/// A device's tensors get its current stream, on which any packing is enqueued too. Nothing waits for it.
void attach_tensors(Message& message, std::span<const at::Tensor> tensors);

struct Contents {
  /// The payload as it was before `attach_tensors`. Points into the message.
  std::string_view payload;
  /// These share the message's buffers and may outlive it. They are leaves, and can be resized.
  std::vector<at::Tensor> tensors;
};

/// Undoes `attach_tensors`. Throws `InvalidMessage` if the description is malformed or reaches outside the
/// buffers.
///
/// Tensors on a device are recorded on its current stream. They need an agent with `torch_runtime`. The
/// indices of a sparse one are not checked, since that would wait for the device.
Contents read_contents(std::string_view payload, std::span<const Buffer> buffers);

inline Contents read_contents(const Message& message) {
  return read_contents(message.payload, message.tensors);
}

}  // namespace tensorway::rpc
