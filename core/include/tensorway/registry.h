#pragma once

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "tensorway/device.h"

namespace tensorway {

class ChannelFactory;
class Config;
class Transport;

namespace detail {
class ContextCore;
}

enum class BackendKind { kTransport, kChannel };

struct BackendStatus {
  std::string name;
  BackendKind kind = BackendKind::kTransport;
  bool usable = false;
  /// Why it is not usable, or what limits its use. May be empty.
  std::string reason;
  /// Why it works worse on this machine than it could. May be empty.
  std::string warning{};
};

/// The backends that a context can choose from. A plain value; backends themselves hold no state.
class Registry {
 public:
  /// Throws `InvalidArgument` if the name is taken.
  void add(std::shared_ptr<const Transport> transport);
  void add(std::shared_ptr<const ChannelFactory> channel);
  /// `driver` is called whenever one is needed, on any thread, and gives one that lasts as long as the
  /// process. `loaded` says whether the driver is loaded already; only then do contexts empty its cache.
  void add(DeviceType type, std::function<DeviceDriver&()> driver, std::function<bool()> loaded = {});

  [[nodiscard]] std::vector<std::string> names(BackendKind kind) const;

  /// These throw `InvalidArgument`, listing the valid names.
  [[nodiscard]] const Transport& transport(std::string_view name) const;
  [[nodiscard]] const ChannelFactory& channel(std::string_view name) const;

  /// Loads the driver at first use, which may block. Throws `InvalidArgument`, saying why there is none.
  [[nodiscard]] DeviceDriver& driver(DeviceType type) const;

  /// Tries every backend on this machine, configured or not.
  [[nodiscard]] std::vector<BackendStatus> diagnose(const Config& config) const;

 private:
  friend class detail::ContextCore;

  /// Replaces each backend with what its `configured` gives. A context does this to its own copy.
  void configure(const Config& config);

  /// `DeviceDriver::empty_cache` on those that are loaded.
  void empty_device_caches(Timeout limit) const;

  struct Driver {
    std::function<DeviceDriver&()> get;
    std::function<bool()> loaded;
  };

  std::vector<std::shared_ptr<const Transport>> transports_;
  std::vector<std::shared_ptr<const ChannelFactory>> channels_;
  std::map<DeviceType, Driver> drivers_;
};

}  // namespace tensorway
