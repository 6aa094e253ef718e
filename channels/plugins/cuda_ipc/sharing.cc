#include "sharing.h"

#include <algorithm>
#include <condition_variable>
#include <map>
#include <mutex>
#include <tuple>
#include <unordered_map>
#include <vector>

#include "tensorway/backend/attempt.h"

namespace tensorway::cuda {
namespace {

using Clock = std::chrono::steady_clock;

/// We never learn that an allocation was freed, so the handles are forgotten now and then.
constexpr std::size_t kMostExports = 4096;

struct Exports {
  const Nonce owner = random_nonce();
  std::mutex mutex;
  std::unordered_map<std::uint64_t, Exported> by_id;
};

// Neither cache is ever destroyed, since channels may close while the process exits.
Exports& exports() {
  static Exports& instance = *new Exports;
  return instance;
}

/// Its lock is never held across a call to the driver.
class Imports {
 public:
  static Imports& instance() {
    static Imports& imports = *new Imports;
    return imports;
  }

  Mapping find(Device device, const Exported& allocation) {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find({allocation.owner, device, allocation.id});
    return found == entries_.end() || found->second.in_transit ? nullptr : lease(found->second, allocation);
  }

  Mapping open(DeviceDriver& driver, Device device, const Exported& allocation) {
    const Key key{allocation.owner, device, allocation.id};
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !entries_.contains(key) || !entries_.at(key).in_transit; });
    const auto [place, fresh] = entries_.try_emplace(key, Entry{allocation});
    if (!fresh) return lease(place->second, allocation);

    lock.unlock();
    CUdeviceptr address = 0;
    std::size_t size = 0;
    const Failure failure = attempt(ErrorKind::kInvalidArgument, [&] {
      address = map(driver, device, allocation);
      // If the driver will not tell, the sender's word has to do.
      driver.with_device(device, [&] {
        if (cuMemGetAddressRange(nullptr, &size, address) != CUDA_SUCCESS) size = allocation.size;
      });
    });
    lock.lock();
    changed_.notify_all();
    if (failure) {
      entries_.erase(key);
      failure->raise();
    }
    Entry& entry = entries_.at(key);
    entry.address = address;
    entry.size = size;
    entry.in_transit = false;
    return lease(entry, allocation);
  }

  bool close_idle(DeviceDriver& driver, const Nonce& owner, Clock::duration age) {
    const Clock::time_point limit = Clock::now() - age;
    close_if(driver, [&](const Key& key, const Entry& entry) {
      return std::get<Nonce>(key) == owner && entry.last_use <= limit;
    });
    const std::lock_guard lock(mutex_);
    return std::ranges::any_of(entries_,
                               [&](const auto& entry) { return std::get<Nonce>(entry.first) == owner; });
  }

 private:
  using Key = std::tuple<Nonce, Device, std::uint64_t>;

  struct Entry {
    Exported allocation;
    CUdeviceptr address = 0;
    std::size_t size = 0;
    std::size_t users = 0;
    Clock::time_point last_use{};
    /// Some thread is opening or closing it.
    bool in_transit = true;
  };

  Mapping lease(Entry& entry, const Exported& claimed) {
    if (claimed.size > entry.size) throw InvalidMessage("the sender offers more memory than it has exported");
    ++entry.users;
    return {pointer_to(entry.address), [this, &entry](std::byte* /*start*/) {
              const std::lock_guard lock(mutex_);
              entry.last_use = Clock::now();
              if (--entry.users == 0) changed_.notify_all();
            }};
  }

  CUdeviceptr map(DeviceDriver& driver, Device device, const Exported& allocation) {
    CUdeviceptr address = 0;
    CUresult result = CUDA_SUCCESS;
    const auto open_handle = [&] {
      result = cuIpcOpenMemHandle(&address, allocation.handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS);
    };
    driver.with_device(device, open_handle);
    if (result == CUDA_ERROR_ALREADY_MAPPED) {
      make_way(driver, allocation);
      driver.with_device(device, open_handle);
    }
    check(result, "cuIpcOpenMemHandle");
    return address;
  }

  /// The owner has freed an allocation that is still mapped here, and has its addresses in use again.
  void make_way(DeviceDriver& driver, const Exported& allocation) {
    const auto in_the_way = [&](const Key& /*key*/, const Entry& entry) {
      const Exported& other = entry.allocation;
      return other.owner == allocation.owner && other.id < allocation.id &&
             other.base < allocation.base + allocation.size && allocation.base < other.base + other.size;
    };
    const auto settled = [&] {
      return std::ranges::none_of(entries_, [&](const auto& entry) {
        return in_the_way(entry.first, entry.second) && (entry.second.users > 0 || entry.second.in_transit);
      });
    };
    {
      // Only a copy for a revoked transfer, or a close, can be at it. The limit is against a peer that lies.
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, std::chrono::minutes(1), settled);
    }
    close_if(driver, in_the_way);
    std::unique_lock lock(mutex_);
    changed_.wait_for(lock, std::chrono::minutes(1), settled);
  }

  template <typename Condition>
  void close_if(DeviceDriver& driver, Condition condition) {
    // One at a time, so that the others can still be used while the device is being waited for.
    for (std::unique_lock lock(mutex_);;) {
      const auto found = std::ranges::find_if(entries_, [&](const auto& entry) {
        return entry.second.users == 0 && !entry.second.in_transit && condition(entry.first, entry.second);
      });
      if (found == entries_.end()) return;
      found->second.in_transit = true;
      lock.unlock();
      // It fails if the device has, and then the mapping is gone anyway.
      attempt(ErrorKind::kInvalidArgument, [&] {
        driver.with_device(std::get<Device>(found->first),
                           [&] { cuIpcCloseMemHandle(found->second.address); });
      });
      lock.lock();
      entries_.erase(found);
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::map<Key, Entry> entries_;
};

}  // namespace

std::optional<Exported> export_around(DeviceDriver& driver, Device device, const void* pointer) {
  std::optional<Exported> exported;
  driver.with_device(device, [&] {
    unsigned long long id = 0;
    int capable = 0;
    int ordinal = -1;
    std::array names{CU_POINTER_ATTRIBUTE_BUFFER_ID, CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE,
                     CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
    std::array<void*, 3> values{&id, &capable, &ordinal};
    if (cuPointerGetAttributes(names.size(), names.data(), values.data(), address_of(pointer)) !=
            CUDA_SUCCESS ||
        capable == 0 || ordinal != device.index) {
      return;
    }
    Exports& cache = exports();
    if (const std::lock_guard lock(cache.mutex); cache.by_id.contains(id)) {
      exported = cache.by_id.at(id);
      return;
    }
    CUdeviceptr base = 0;
    std::size_t size = 0;
    CUipcMemHandle handle{};
    if (cuMemGetAddressRange(&base, &size, address_of(pointer)) != CUDA_SUCCESS ||
        cuIpcGetMemHandle(&handle, base) != CUDA_SUCCESS) {
      return;
    }
    exported = {cache.owner, id, base, size, handle};
    const std::lock_guard lock(cache.mutex);
    if (cache.by_id.size() == kMostExports) cache.by_id.clear();
    cache.by_id.emplace(id, *exported);
  });
  return exported;
}

Mapping find_mapping(Device device, const Exported& allocation) {
  return Imports::instance().find(device, allocation);
}

Mapping open_mapping(DeviceDriver& driver, Device device, const Exported& allocation) {
  if (allocation.owner == exports().owner)
    throw InvalidArgument("a process cannot open its own memory; the channel local is for that");
  return Imports::instance().open(driver, device, allocation);
}

bool close_idle_mappings(DeviceDriver& driver, const Nonce& owner, std::chrono::milliseconds age) {
  return Imports::instance().close_idle(driver, owner, age);
}

}  // namespace tensorway::cuda
