#pragma once

#include "tensorway/torch/detail/reply.h"

namespace tensorway::rpc::detail {

/// Serves a `BACKWARD_AUTOGRAD_REQ`. It moves from `reply`.
void serve_backward(Autograd& autograd, DecodedMessage request, Reply& reply);

}  // namespace tensorway::rpc::detail
