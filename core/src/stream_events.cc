#include "tensorway/detail/stream_events.h"

#include <algorithm>

namespace tensorway::detail {

std::shared_ptr<StreamEvents> StreamEvents::record(std::span<const Buffer> buffers,
                                                   const std::function<DeviceRuntime&(DeviceType)>& runtime) {
  std::shared_ptr<StreamEvents> recorded;
  std::vector<std::pair<Device, void*>> seen;
  for (const Buffer& buffer : buffers) {
    if (buffer.device.is_cpu() || buffer.size == 0) continue;
    const std::pair stream(buffer.device, buffer.stream.handle);
    if (std::ranges::find(seen, stream) != seen.end()) continue;
    seen.push_back(stream);
    std::shared_ptr<Event> event = runtime(buffer.device.type).record(buffer.device, buffer.stream);
    if (!event) continue;
    if (!recorded) recorded = std::make_shared<StreamEvents>();
    recorded->events_.push_back(std::move(event));
  }
  return recorded;
}

std::shared_ptr<StreamEvents> StreamEvents::both(std::shared_ptr<StreamEvents> first,
                                                 const std::shared_ptr<StreamEvents>& second) {
  if (first && second)
    first->events_.insert(first->events_.end(), second->events_.begin(), second->events_.end());
  if (!first) return second;
  return first;
}

bool StreamEvents::reached() {
  while (!events_.empty() && events_.back()->done()) events_.pop_back();
  return events_.empty();
}

}  // namespace tensorway::detail
