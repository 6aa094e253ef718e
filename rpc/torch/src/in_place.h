#pragma once

#include "codec/send_buffers.h"
#include "tensorway/torch/detail/parcel.h"
#include "tensorway/torch/detail/tensor_layout.h"
#include "tensorway/torch/tensors.h"

// A result that lands in the caller's tensors. The request says where in the result each is and how it is
// laid out, and the callee checks that, so a mismatch sends nothing. The response's last buffers are those
// tensors.

namespace tensorway::rpc::detail {

/// Wraps the request, and gives `delivery` the targets: the tensors in `out`. Throws `InvalidArgument`.
void wrap_in_place(Message& request, const c10::IValue& out, Delivery& delivery);

/// The callee's view of such a request. Constant.
class InPlaceRequest {
 public:
  /// Throws `InvalidMessage`.
  InPlaceRequest(std::string_view fields, TensorFinder find_in_python, std::size_t max_nesting);

  struct InPlaceBuffers {
    std::vector<Buffer> buffers;
    std::string fields;
  };

  /// Takes the caller's tensors out of a result. Throws `InvalidArgument` if it does not fit.
  [[nodiscard]] InPlaceBuffers extract(Parcel& result, SendBuffers& buffers) const;

 private:
  struct Target : TensorLayout {
    /// The first slot with the very same memory.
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
