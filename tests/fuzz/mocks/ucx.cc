// A message crosses at once, unless it goes out under the tag 0, which nobody receives. It touches its
// memory, so that AddressSanitizer sees an early release.

#include <sys/eventfd.h>
#include <unistd.h>

#include <cstring>

#include "ucx/rdma.h"
#include "ucx/worker.h"

namespace tensorway::ucx {
namespace {

void touch(const Segment& segment) {
  for (const iovec& piece : segment.pieces) std::memset(piece.iov_base, 0, piece.iov_len);
}

}  // namespace

void configure_library() {}

std::string rdma_warning() { return {}; }

std::shared_ptr<ucp_context> context_towards(const std::string& /*peer_address*/, const Config& /*config*/) {
  static std::max_align_t opaque;
  return {std::shared_ptr<void>(), reinterpret_cast<ucp_context*>(&opaque)};
}

Worker::Worker(std::shared_ptr<ucp_context> context, DeviceDriver* driver, Device device)
    : context_(std::move(context)),
      driver_(driver),
      device_(device),
      worker_(nullptr, nullptr),
      address_(1),
      descriptor_(eventfd(0, EFD_CLOEXEC)) {}

Worker::~Worker() { ::close(descriptor_); }

void Worker::require_cuda(ucp_context& /*context*/) {}

void Worker::connect(Bytes peer_address) {
  if (peer_address[0] != address_[0]) throw InvalidArgument("nobody has that address");
}

bool Worker::advance(Messages& fresh, Messages& ended) {
  const bool any = !fresh.empty();
  while (!fresh.empty()) {
    Message& message = fresh.front();
    touch(message.segment);
    message.whole = !message.outgoing || message.tag != 0;
    Messages& into = message.whole ? ended : under_way_;
    into.splice(into.end(), fresh, fresh.begin());
  }
  return any;
}

bool Worker::arm() { return true; }

Messages Worker::close() noexcept {
  for (const Message& message : under_way_) touch(message.segment);
  return std::move(under_way_);
}

}  // namespace tensorway::ucx
