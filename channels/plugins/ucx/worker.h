#pragma once

#include "library.h"
#include "rdma.h"
#include "segments.h"

namespace tensorway::ucx {

/// One tagged message, to be sent or received.
struct Message {
  bool outgoing = true;
  ucp_tag_t tag = 0;
  Segment segment{};
  /// Called under the lock once UCX has let go of the memory: with whether all of the segment crossed.
  Callback<void(bool)> done{};

  // Only the worker uses these.
  std::unique_ptr<std::byte[]> staging{};
  void* request = nullptr;
  bool whole = false;
};

using Messages = detail::List<Message>;

/// A UCP worker with one endpoint. One thread at a time uses it, never under the progress lock.
///
/// Workers are not shared between peers, because only a worker's end makes UCX give up a receive that has
/// begun.
class Worker {
 public:
  /// With a `driver`, every call runs with `device` current. Throws `InvalidArgument`.
  Worker(std::shared_ptr<ucp_context> context, DeviceDriver* driver, Device device);
  Worker(const Worker&) = delete;
  Worker& operator=(const Worker&) = delete;
  ~Worker();

  /// Throws `InvalidArgument` unless `context` has a transport for CUDA memory.
  static void require_cuda(ucp_context& context);

  [[nodiscard]] Bytes address() const { return address_; }
  /// Turns readable at the first event after `arm`.
  [[nodiscard]] int descriptor() const { return descriptor_; }
  /// Throws `InvalidArgument`, also if the worker's device is a GPU that the lanes do not serve well.
  void connect(Bytes peer_address);
  /// Once connected.
  [[nodiscard]] const std::vector<Lane>& lanes() const { return lanes_; }

  /// Starts all of `fresh`, lets UCX work for a moment, and moves what has ended to `ended`. Returns whether
  /// anything happened. Once it has thrown, only `close` is left.
  bool advance(Messages& fresh, Messages& ended);
  /// Returns false if UCX has more to do first.
  bool arm();

  /// Ends all traffic without the peer's help, and gives up the messages that were under way.
  Messages close() noexcept;

 private:
  template <typename Action>
  void with_device(const Action& action);
  void start(Message& message, const LogCapture& log);
  static bool finish(Message& message, const LogCapture& log);
  void cancel_and_destroy();

  const std::shared_ptr<ucp_context> context_;
  DeviceDriver* const driver_;
  const Device device_;
  std::unique_ptr<ucp_worker, void (*)(ucp_worker*)> worker_{nullptr, ucp_worker_destroy};
  ucp_ep_h endpoint_ = nullptr;
  ucs_status_t endpoint_status_ = UCS_OK;
  std::vector<std::byte> address_;
  std::vector<Lane> lanes_;
  int descriptor_ = -1;
  Messages under_way_;
};

}  // namespace tensorway::ucx
