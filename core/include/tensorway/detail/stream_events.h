#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "tensorway/device.h"

namespace tensorway::detail {

/// An event on each stream of some buffers, recorded when the user handed those over. A pipe gives the
/// buffers to a channel only once the events have fired, so no channel sees a user's stream. Used, and
/// dropped, without the lock.
class StreamEvents {
 public:
  /// Gives null if no stream has work left. `runtime` is asked only if a buffer is on a device.
  static std::shared_ptr<StreamEvents> record(std::span<const Buffer> buffers,
                                              const std::function<DeviceRuntime&(DeviceType)>& runtime);

  /// The events of both, either of which may be null. It may add to `first` and return that.
  static std::shared_ptr<StreamEvents> both(std::shared_ptr<StreamEvents> first,
                                            const std::shared_ptr<StreamEvents>& second);

  /// Whether all events have fired. For one thread at a time. Throws `Error` if a device has failed.
  [[nodiscard]] bool reached();

  /// Set when the operation has ended, so that polling stops.
  std::atomic<bool> abandoned = false;

 private:
  std::vector<std::shared_ptr<Event>> events_;
};

}  // namespace tensorway::detail
