#pragma once

#include "tensorway/detail/receive_targets.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::rpc::detail {

using tensorway::detail::ReceiveTargets;
using tensorway::detail::StreamEvents;

/// Throws `InvalidArgument` unless the map is 1-to-1 between valid devices.
void check_map(const std::string& worker, const DeviceMap& map);

/// Applies an agent's device maps to outgoing tensors, and allocates device memory for incoming ones.
/// Constant. It calls the device runtime, so use it without the lock.
class DevicePlacement {
 public:
  /// Throws `InvalidArgument`.
  DevicePlacement(const std::string& own_name, const Registry& registry, const AgentOptions& options);

  [[nodiscard]] const std::shared_ptr<Streams>& streams() const { return streams_; }
  [[nodiscard]] const AgentOptions& options() const { return options_; }
  /// Empty if there is none.
  [[nodiscard]] const DeviceMap& map_to(const WorkerInfo& worker) const;

  enum class Direction { kRequest, kResponse };
  /// Sets each tensor's target device, and records events on the tensors' streams, which the send waits for.
  /// For a response, `map` is the inverse of the request's. Throws `InvalidArgument`.
  std::shared_ptr<StreamEvents> assign_targets(std::span<Buffer> tensors, const DeviceMap& map,
                                               const WorkerInfo& to, Direction direction) const;

  /// Throws `Overloaded`, or `InvalidArgument` if the device is not one of the agent's.
  [[nodiscard]] Buffer allocate(Device device, std::size_t size) const;
  [[nodiscard]] std::shared_ptr<StreamEvents> record_events(std::span<const Buffer> tensors) const;
  /// Throws `InvalidArgument`.
  [[nodiscard]] std::shared_ptr<const ReceiveTargets> receive_targets(const Delivery& delivery) const;

  /// Prepares a request's tensors for work on this thread's current streams, which are the handler's.
  void use_on_current_streams(std::span<Buffer> tensors) const;

 private:
  void require_own(Device device) const;

  std::string own_name_;
  AgentOptions options_;
  DeviceMap no_map_;
  std::shared_ptr<Streams> streams_;
};

}  // namespace tensorway::rpc::detail
