#pragma once

#include "tensorway/torch/agent.h"

namespace tensorway::rpc::detail {

/// Handles a request whose caller has timed out, without running it, so that torch's reference counts stay
/// right. References among its arguments are read and dropped, and the one that it was to create gets
/// `reason` as its error.
void drop_expired(const torch_rpc::Message& request, const TorchAgentOptions& options, const Error& reason);

/// Reads and drops the references in a response that its caller will discard. Torch has counted them as sent,
/// and would keep their values for ever.
void drop_late_result(const torch_rpc::Message& response, const TorchAgentOptions& options);

}  // namespace tensorway::rpc::detail
