#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "tensorway/device.h"

namespace tensorway::detail {

/// Where the streams of some buffers stood when those were handed over. A pipe keeps the buffers from its
/// channels until the streams have got there, so that no channel ever sees a user's stream. Used, and
/// dropped, without the lock.
class Marks {
 public:
  /// Gives null if no stream has work left. `runtime` is asked only if a buffer is on a device.
  static std::shared_ptr<Marks> record(std::span<const Buffer> buffers,
                                       const std::function<DeviceRuntime&(DeviceType)>& runtime);

  /// Either may be null. It may change and give the first.
  static std::shared_ptr<Marks> both(std::shared_ptr<Marks> first, const std::shared_ptr<Marks>& second);

  /// For one thread at a time. Throws `Error` if a device has failed.
  [[nodiscard]] bool reached();

  /// Nobody waits for them any more.
  std::atomic<bool> abandoned = false;

 private:
  std::vector<std::shared_ptr<Event>> events_;
};

}  // namespace tensorway::detail
