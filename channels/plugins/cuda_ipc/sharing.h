#pragma once

#include <chrono>
#include <memory>
#include <optional>

#include "common/cuda_check.h"
#include "tensorway/backend/process.h"
#include "tensorway/device.h"

// Exports and imports of device memory. Both caches are the process's, as the driver's own tables are. They
// have locks of their own, and are not for use under the progress lock.

namespace tensorway::cuda {

/// A whole allocation, as another process needs to know it.
struct Exported {
  /// Tells exporting processes apart.
  Nonce owner;
  /// Never recurs within the owner, unlike the address.
  std::uint64_t id;
  std::uint64_t base;
  std::uint64_t size;
  CUipcMemHandle handle;

  [[nodiscard]] bool holds(std::uint64_t address, std::uint64_t bytes) const {
    return address >= base && bytes <= size && address - base <= size - bytes;
  }
};

/// The allocation that `pointer` lies in, unless it cannot be exported from `device`.
std::optional<Exported> export_around(DeviceDriver& driver, Device device, const void* pointer);

/// The start of another process's allocation, which stays mapped for as long as a copy of this lives. It may
/// be dropped anywhere.
using Mapping = std::shared_ptr<std::byte>;

/// Quick. Null unless it is open already.
Mapping find_mapping(Device device, const Exported& allocation);
/// Blocks.
Mapping open_mapping(DeviceDriver& driver, Device device, const Exported& allocation);
/// Closes those of `owner` that nobody has used for `age`, and returns whether others are left. Closing waits
/// for all work on the device.
bool close_idle_mappings(DeviceDriver& driver, const Nonce& owner, std::chrono::milliseconds age);

}  // namespace tensorway::cuda
