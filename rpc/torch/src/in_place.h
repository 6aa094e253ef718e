#pragma once

#include "codec/send_buffers.h"
#include "tensorway/torch/detail/message_forms.h"
#include "tensorway/torch/detail/tensor_layout.h"
#include "tensorway/torch/tensors.h"

// Calls with `out=`, whose result is written into the caller's tensors, the targets. The request gives each
// target's path in the result and its layout. The callee checks the result against those, so on a mismatch it
// sends no data. The response's last buffers are received straight into the targets.

namespace tensorway::rpc::detail {

/// Wraps the request, and gives `delivery` the targets: the tensors in `out`. Throws `InvalidArgument`.
void wrap_in_place(Message& request, const c10::IValue& out, Delivery& delivery);

/// The targets of such a request, as the callee has parsed them. Constant.
class InPlaceRequest {
 public:
  /// Throws `InvalidMessage`.
  InPlaceRequest(std::string_view fields, TensorFinder find_in_python, std::size_t max_nesting);

  struct InPlaceBuffers {
    std::vector<Buffer> buffers;
    std::string fields;
  };

  /// Removes from a result the tensors that go into targets, and returns their buffers with the fields of the
  /// response's wrapper. Throws `InvalidArgument` if the result does not fit.
  [[nodiscard]] InPlaceBuffers extract(UnencodedMessage& result, SendBuffers& buffers) const;

 private:
  struct Target : TensorLayout {
    /// The index of the first target with the very same memory, as for tied weights.
    std::size_t first;
  };

  const TensorFinder find_in_python_;
  const std::size_t max_nesting_;
  std::vector<Path> paths_;
  std::vector<Target> targets_;
};

/// `read_contents` for a response with those fields, with the targets back in their places.
Contents read_in_place_contents(std::string_view fields, std::string_view payload, const Message& response);

}  // namespace tensorway::rpc::detail
