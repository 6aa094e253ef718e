#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <optional>

#include "common/cuda_check.h"
#include "tensorway/backend/process.h"
#include "tensorway/device.h"

// Device memory that one process lends to another.
//
// CUDA forbids freeing memory that an importer still maps, and a pipe may end before either side has spoken.
// So each lease has a page of System V shared memory, which the importer attaches for as long as it maps any
// of the lease. The kernel counts attachments, and ends those of a process that dies.

namespace tensorway::cuda {

/// CUDA shares memory in these units, so an allocation of any other size would take its neighbours along.
inline constexpr std::size_t kExportUnit = std::size_t{2} << 20;

struct LeaseId {
  /// Also written in the page.
  Nonce key;
  std::int64_t page;

  auto operator<=>(const LeaseId&) const = default;  // NOLINT(modernize-use-nullptr): it means the implicit 0
};

/// A whole allocation, as another process needs to know it.
struct Exported {
  LeaseId lease;
  std::uint64_t base;
  std::uint64_t size;
  CUipcMemHandle handle;

  [[nodiscard]] bool holds(std::uint64_t address, std::uint64_t bytes) const {
    return address >= base && bytes <= size && address - base <= size - bytes;
  }
};

/// The exporter's end. Any thread may use it, and it may be made and dropped under the progress lock.
class Lease {
 public:
  /// `owner` keeps the memory allocated. Throws `Overloaded`.
  explicit Lease(std::shared_ptr<void> owner);
  Lease(const Lease&) = delete;
  Lease& operator=(const Lease&) = delete;
  /// The owner is dropped, in the background, once the importer has let go or died.
  ~Lease();

  [[nodiscard]] const LeaseId& id() const { return id_; }

  /// Without the progress lock. The allocation that `pointer` lies in, unless it cannot be exported.
  std::optional<Exported> export_around(DeviceDriver& driver, Device device, const void* pointer);

  /// The importer has been told to let go. Owned by the progress lock.
  bool recalled = false;

 private:
  std::shared_ptr<void> owner_;
  LeaseId id_{};
  std::shared_ptr<void> page_;
  std::mutex mutex_;
  /// By end address. No address recurs, since `owner_` keeps the memory allocated.
  std::map<std::uint64_t, Exported> exports_;
};

/// The importer's end. Any thread may use it, and it may be made and dropped under the progress lock.
class Import {
 public:
  Import() = default;
  Import(const Import&) = delete;
  Import& operator=(const Import&) = delete;
  /// Closes the mappings in the background, since that waits for their devices.
  ~Import();

  /// Where the allocation starts here. Quick, and null unless it is open already. Throws `InvalidMessage`.
  std::byte* find(Device device, const Exported& allocation);
  /// The same, but opens the allocation if need be, which blocks.
  std::byte* open(DeviceDriver& driver, Device device, const Exported& allocation);

 private:
  struct Mapping {
    std::byte* start;
    std::size_t size;
  };

  /// Held across calls to the driver, unlike `mutex_`.
  std::mutex opening_;
  DeviceDriver* driver_ = nullptr;
  std::shared_ptr<void> page_;
  std::mutex mutex_;
  /// By the device here and the exporter's address.
  std::map<std::pair<Device, std::uint64_t>, Mapping> mappings_;
};

}  // namespace tensorway::cuda
