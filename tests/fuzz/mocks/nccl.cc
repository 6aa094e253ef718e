// Every job is over at once. A transfer touches its memory, so that AddressSanitizer sees an early release.

#include <cstring>

#include "nccl/communicator.h"

namespace tensorway::nccl {

void check_version() {}
ncclUniqueId unique_id() { return {}; }

void Communicator::join(const ncclUniqueId& id) {
  if (id.internal[0] != 0) throw InvalidArgument("nobody has that id");
}

void Communicator::transfer(Ranges ranges, bool /*sending*/) {
  const std::lock_guard lock(mutex_);
  if (aborted_) return;
  for (const Range& range : ranges) std::memset(range.data, rank_, range.size);
}

bool Communicator::poll() {
  if (aborted_) throw Closed("the communicator was aborted");
  return true;
}

void Communicator::abort() {
  const std::lock_guard lock(mutex_);
  aborted_ = true;
}

}  // namespace tensorway::nccl
