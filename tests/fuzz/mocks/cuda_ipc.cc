// Memory on cuda:0 can be exported; on cuda:1, only what is aligned as an allocation is. Mapping the peer's
// gives a heap block of the size that it claims, so that AddressSanitizer sees a copy from outside it.

#include <cstdlib>

#include "cuda_ipc/sharing.h"
#include "tensorway/backend/background.h"

namespace tensorway::cuda {

Lease::Lease(std::shared_ptr<void> owner) : owner_(std::move(owner)) {}

Lease::~Lease() {
  run_in_background({}, [owner = std::move(owner_)] { return true; });
}

std::optional<Exported> Lease::export_around(DeviceDriver& /*driver*/, Device device, const void* pointer) {
  if (device.index != 0 && address_of(pointer) % 2 != 0) return std::nullopt;
  return Exported{id_, address_of(pointer), 1 << 30, {}};
}

Import::~Import() {
  for (const auto& entry : mappings_) std::free(entry.second.start);
}

std::byte* Import::find(Device device, const Exported& allocation) {
  const std::lock_guard lock(mutex_);
  const auto found = mappings_.find({device, allocation.base});
  if (found == mappings_.end()) return nullptr;
  if (allocation.size > found->second.size) throw InvalidMessage("it is larger than it was");
  return found->second.start;
}

std::byte* Import::open(DeviceDriver& driver, Device device, const Exported& allocation) {
  const std::lock_guard alone(opening_);
  if (std::byte* start = find(device, allocation)) return start;
  driver_ = &driver;
  driver_->with_device(device, [] {});
  if (allocation.size == 0 || allocation.size > 64 << 10) throw InvalidArgument("the handle is not valid");
  auto* start = static_cast<std::byte*>(std::calloc(allocation.size, 1));
  const std::lock_guard lock(mutex_);
  mappings_[{device, allocation.base}] = {start, allocation.size};
  return start;
}

}  // namespace tensorway::cuda
