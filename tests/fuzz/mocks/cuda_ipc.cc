// Memory on cuda:0 can be exported; on cuda:1, only what is aligned as an allocation is. Mapping the peer's
// gives a heap block of the size that it claims, so that AddressSanitizer sees a copy from outside it.

#include <cstdlib>

#include "cuda_ipc/sharing.h"

namespace tensorway::cuda {

std::optional<Exported> export_around(DeviceDriver& /*driver*/, Device device, const void* pointer) {
  if (device.index != 0 && address_of(pointer) % 2 != 0) return std::nullopt;
  return Exported{{}, 1, address_of(pointer), 1 << 30, {}};
}

Mapping find_mapping(Device /*device*/, const Exported& /*allocation*/) { return nullptr; }

Mapping open_mapping(DeviceDriver& driver, Device device, const Exported& allocation) {
  driver.with_device(device, [] {});
  if (allocation.size == 0 || allocation.size > 64 << 10) throw InvalidArgument("the handle is not valid");
  return {static_cast<std::byte*>(std::calloc(allocation.size, 1)), std::free};
}

bool close_idle_mappings(DeviceDriver& /*driver*/, const Nonce& /*owner*/,
                         std::chrono::milliseconds /*age*/) {
  return false;
}

}  // namespace tensorway::cuda
