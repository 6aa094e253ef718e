#include "cuda/segments.h"

#include <sys/mman.h>
#include <sys/shm.h>

#include <array>
#include <atomic>
#include <cerrno>

#include "common.h"

namespace standin {
namespace {

/// An entry is a segment's id above one plus its device, or zero. The kernel says which are still alive, so a
/// killed process needs no cleaning up after.
using Ledger = std::array<std::atomic<std::uint64_t>, 8191>;
constexpr int kDeviceBits = 8;

std::size_t size_of(int id) {
  shmid_ds status{};
  return shmctl(id, IPC_STAT, &status) == 0 ? status.shm_segsz : 0;
}

Ledger* join_machine() {
  constexpr const char* kVariable = "STANDIN_MACHINE";
  void* address = nullptr;
  if (std::getenv(kVariable) != nullptr) {
    address = map_segment(static_cast<int>(setting(kVariable, 0)), nullptr, sizeof(Ledger));
  }
  if (address == nullptr) {
    setenv(kVariable, std::to_string(create_segment(address, sizeof(Ledger))).c_str(), 1);
  }
  // A child that is forked before cuInit may still use the driver.
  madvise(address, sizeof(Ledger), MADV_DOFORK);
  return static_cast<Ledger*>(address);
}

/// Behind a guard, because ThreadSanitizer cannot see the lock that orders two threads' `dlopen`.
Ledger& ledger() {
  static Ledger& joined = *join_machine();
  return joined;
}

// At load, so that children started before the first call inherit the variable too.
[[gnu::constructor]] void join_at_load() { ledger(); }

}  // namespace

int create_segment(void*& address, std::size_t size) {
  const int id = shmget(IPC_PRIVATE, size, SHM_NORESERVE | 0600);
  if (id >= 0) address = map_segment(id, address, size);
  const int error = errno;
  if (id >= 0) shmctl(id, IPC_RMID, nullptr);
  if (id < 0 || address == nullptr) {
    fatal(std::string("no System V segment: ") + std::strerror(error) +
          ". Each live allocation takes one, and kernel.shmmni limits their number");
  }
  return id;
}

void* map_segment(int id, void* address, std::size_t size) {
  if (size_of(id) != size) return nullptr;
  void* mapped = shmat(id, address, address != nullptr ? SHM_REMAP : 0);
  if (mapped == MAP_FAILED) return nullptr;
  madvise(mapped, size, MADV_DONTFORK);
  return mapped;
}

std::size_t mappings_of(int id) {
  shmid_ds status{};
  return shmctl(id, IPC_STAT, &status) == 0 ? status.shm_nattch : 0;
}

void charge(int id, int physical_device) {
  const std::uint64_t value = (static_cast<std::uint64_t>(id) << kDeviceBits) + physical_device + 1;
  for (auto& entry : ledger()) {
    std::uint64_t empty = 0;
    if (entry.compare_exchange_strong(empty, value, std::memory_order_relaxed)) return;
  }
  fatal("too many live allocations");
}

std::size_t occupied(int physical_device) {
  std::size_t total = 0;
  for (auto& entry : ledger()) {
    std::uint64_t value = entry.load(std::memory_order_relaxed);
    if (static_cast<int>(value % (1 << kDeviceBits)) != physical_device + 1) continue;
    const std::size_t size = size_of(static_cast<int>(value >> kDeviceBits));
    if (size == 0) entry.compare_exchange_strong(value, 0, std::memory_order_relaxed);
    total += size;
  }
  return total;
}

}  // namespace standin
