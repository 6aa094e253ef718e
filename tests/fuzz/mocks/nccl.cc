// Every job is over at once. A transfer touches its memory, so that AddressSanitizer sees an early release.

#include <cstring>

#include "nccl/communicator.h"

namespace tensorway::nccl {

void check_version() {}
ncclUniqueId unique_id() { return {}; }

void Communicator::join(DeviceDriver& /*driver*/, const ncclUniqueId& id) {
  if (id.internal[0] != 0) throw InvalidArgument("nobody has that id");
}

void Communicator::transfer(Operation operation, std::vector<channels::Chunk> chunks) {
  const std::lock_guard lock(mutex_);
  if (aborted_ || operation == Operation::kDrop) return;
  for (const channels::Chunk& chunk : std::exchange(chunks, {})) {
    for (const iovec& piece : chunk) std::memset(piece.iov_base, rank_, piece.iov_len);
  }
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
