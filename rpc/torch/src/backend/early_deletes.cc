#include "backend/early_deletes.h"

#include <torch/csrc/distributed/rpc/rref_proto.h>

#include "common/torch_state.h"

namespace tensorway::rpc::detail {

void EarlyDeletes::note(const Request& request) {
  // Some never fall due: their function did not run, or ran on an earlier worker of this name.
  constexpr std::size_t kMaxKept = 1024;
  const auto parsed = ::torch::distributed::rpc::RRefUserDelete::fromMessage(*request);
  const std::lock_guard lock(mutex_);
  if (has_fork(parsed->rrefId(), parsed->forkId())) return;
  if (early_.size() == kMaxKept) early_.pop_front();
  early_.push_back({parsed->rrefId(), parsed->forkId(), request});
}

std::vector<EarlyDeletes::Request> EarlyDeletes::take_due() {
  std::vector<Request> due;
  const std::lock_guard lock(mutex_);
  early_.remove_if([&](const Early& early) {
    if (!has_fork(early.reference, early.fork)) return false;
    due.push_back(early.request);
    return true;
  });
  return due;
}

}  // namespace tensorway::rpc::detail
