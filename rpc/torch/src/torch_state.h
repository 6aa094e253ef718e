#pragma once

#include <cstddef>
#include <memory>

namespace c10::ivalue {
struct Future;
}

namespace torch::distributed::rpc {
class RpcAgent;
struct GloballyUniqueId;
}  // namespace torch::distributed::rpc

// Torch's state of the process, where torch offers no way to it.

namespace tensorway::rpc::detail {

/// Makes torch's references use `agent`. Otherwise they stay with the process's first agent, and after its
/// shutdown can neither be passed on nor freed. No other thread may be using references.
void reopen_references(std::shared_ptr<::torch::distributed::rpc::RpcAgent> agent);

/// Makes torch number references and autograd contexts from a random start. Otherwise a restarted worker
/// repeats the numbers of the dead one, and is given the values and gradients that others still hold for
/// that.
void draw_fresh_ids();

std::size_t count_callbacks(c10::ivalue::Future& future);

/// Whether this worker owns `reference`, and counts `fork` among its users.
bool has_fork(const ::torch::distributed::rpc::GloballyUniqueId& reference,
              const ::torch::distributed::rpc::GloballyUniqueId& fork);

/// Whether a reference whose value its owner may not have made yet has been put into a message that is yet to
/// arrive.
bool is_passing_unmade_reference();

/// Changes whenever a reference is made or put into a message.
std::int64_t next_reference_id();

}  // namespace tensorway::rpc::detail
