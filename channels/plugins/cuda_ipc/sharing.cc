#include "sharing.h"

#include <sys/mman.h>
#include <sys/shm.h>

#include <array>
#include <atomic>
#include <cerrno>
#include <vector>

#include "tensorway/backend/attempt.h"
#include "tensorway/backend/background.h"

namespace tensorway::cuda {
namespace {

/// The importer attaches and then reads `ended`; the exporter sets that and then counts the attachments. So
/// one of them always sees the other.
struct LeasePage {
  Nonce key;
  Nonce process;
  std::atomic<std::uint32_t> ended;
};

const Nonce& this_process() {
  static const Nonce identity = random_nonce();
  return identity;
}

/// Null, with `errno` set, if it fails.
std::shared_ptr<void> attach(std::int64_t page, int flags) {
  void* address = shmat(static_cast<int>(page), nullptr, flags);
  if (address == MAP_FAILED) return nullptr;  // NOLINT(performance-no-int-to-ptr): the system's constant
  // A forked child would count as an importer.
  madvise(address, sizeof(LeasePage), MADV_DONTFORK);
  return {address, shmdt};
}

std::shared_ptr<void> attach_as_importer(const LeaseId& lease) {
  std::shared_ptr<void> attached = attach(lease.page, SHM_RDONLY);
  const auto* page = static_cast<const LeasePage*>(attached.get());
  if (page == nullptr || page->key != lease.key || page->ended != 0) {
    throw InvalidArgument(
        "the sender has taken its memory back, or is another user's, or in another IPC namespace (containers "
        "need --ipc=host)");
  }
  if (page->process == this_process())
    throw InvalidArgument("a process cannot open its own memory; the channel local is for that");
  return attached;
}

void keep_until_exit(std::shared_ptr<void> page) {
  static auto& mutex = *new std::mutex;
  static auto& pages = *new std::vector<std::shared_ptr<void>>;
  const std::lock_guard lock(mutex);
  pages.push_back(std::move(page));
}

}  // namespace

Lease::Lease(std::shared_ptr<void> owner)
    : owner_(std::move(owner)), id_{random_nonce(), shmget(IPC_PRIVATE, sizeof(LeasePage), 0600)} {
  if (id_.page >= 0) page_ = attach(id_.page, 0);
  const int error = errno;
  // From now on the page lasts exactly as long as a process has it attached.
  if (id_.page >= 0) shmctl(static_cast<int>(id_.page), IPC_RMID, nullptr);
  if (!page_)
    throw Overloaded("no System V shared memory can be had (kernel.shmmni): " + describe_errno(error));
  new (page_.get()) LeasePage{id_.key, this_process(), 0};
}

Lease::~Lease() {
  static_cast<LeasePage*>(page_.get())->ended = 1;
  run_in_background({}, [owner = std::move(owner_), page = std::move(page_), id = id_.page] {
    shmid_ds status{};
    return shmctl(static_cast<int>(id), IPC_STAT, &status) != 0 || status.shm_nattch <= 1;
  });
}

std::optional<Exported> Lease::export_around(DeviceDriver& driver, Device device, const void* pointer) {
  const CUdeviceptr address = address_of(pointer);
  const std::lock_guard lock(mutex_);
  const auto known = exports_.upper_bound(address);
  if (known != exports_.end() && known->second.holds(address, 1)) return known->second;

  std::optional<Exported> exported;
  driver.with_device(device, [&] {
    int capable = 0;
    int ordinal = -1;
    std::array names{CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    std::array<void*, 2> values{&capable, &ordinal};
    CUdeviceptr base = 0;
    std::size_t size = 0;
    CUipcMemHandle handle{};
    if (cuPointerGetAttributes(names.size(), names.data(), values.data(), address) == CUDA_SUCCESS &&
        capable != 0 && ordinal == device.index &&
        cuMemGetAddressRange(&base, &size, address) == CUDA_SUCCESS && size % kExportUnit == 0 &&
        cuIpcGetMemHandle(&handle, base) == CUDA_SUCCESS) {
      exported = exports_[base + size] = {id_, base, size, handle};
    }
  });
  return exported;
}

Import::~Import() {
  for (const auto& [key, mapping] : mappings_) {
    run_in_background(key.first, [driver = driver_, device = key.first, start = mapping.start, page = page_] {
      const auto close = [&] { check(cuIpcCloseMemHandle(address_of(start)), "cuIpcCloseMemHandle"); };
      // A device that has failed closes nothing, so the lease has to last as long as the process.
      if (attempt(ErrorKind::kInvalidArgument, [&] { driver->with_device(device, close); }))
        keep_until_exit(page);
      return true;
    });
  }
}

std::byte* Import::find(Device device, const Exported& allocation) {
  const std::lock_guard lock(mutex_);
  const auto found = mappings_.find({device, allocation.base});
  if (found == mappings_.end()) return nullptr;
  if (allocation.size > found->second.size)
    throw InvalidMessage("the sender offers more memory than it has exported");
  return found->second.start;
}

std::byte* Import::open(DeviceDriver& driver, Device device, const Exported& allocation) {
  const std::lock_guard alone(opening_);
  if (std::byte* start = find(device, allocation)) return start;
  if (!page_) page_ = attach_as_importer(allocation.lease);
  driver_ = &driver;
  driver.with_device(device, [&] {
    // Another lease may have the same allocation. The driver counts references.
    CUdeviceptr address = 0;
    check(cuIpcOpenMemHandle(&address, allocation.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
          "cuIpcOpenMemHandle");
    std::size_t size = 0;
    // If the driver cannot give the size, trust the sender's.
    if (cuMemGetAddressRange(nullptr, &size, address) != CUDA_SUCCESS) size = allocation.size;
    const std::lock_guard lock(mutex_);
    mappings_[{device, allocation.base}] = {pointer_to(address), size};
  });
  return find(device, allocation);
}

}  // namespace tensorway::cuda
