#pragma once

#include "tensorway/torch/agent.h"

namespace tensorway::rpc::detail {

/// Does for a request whose caller has timed out all that torch's references need, without running it. Those
/// among its arguments are read and dropped, and the one that it was to make gets `reason` as its error.
void drop_expired(const torch_rpc::Message& request, const TorchAgentOptions& options, const Error& reason);

}  // namespace tensorway::rpc::detail
