#include "on_demand.h"

#include <dlfcn.h>

#include <cstdlib>
#include <mutex>

#include "tensorway/backend/plugin.h"

namespace tensorway::builtin {
namespace {

/// Found while the library loads: a relative path would not survive a change of directory.
const std::filesystem::path& plugin_folder = *new std::filesystem::path([] {
  Dl_info library{};
  dladdr(reinterpret_cast<void*>(&cuda_driver), &library);
  std::error_code ignored;
  return std::filesystem::canonical(library.dli_fname, ignored).parent_path() / "tensorway";
}());

/// The backends of one plugin. Any thread may use it, and waits only for another that is loading the same.
class LazyPlugin {
 public:
  LazyPlugin(std::string_view name, std::string_view needs) : name_(name), needs_(needs) {}

  [[nodiscard]] bool loaded() const { return loaded_.load(std::memory_order_acquire); }

  const Registry& load() const {
    if (loaded()) return backends_;
    const std::lock_guard lock(mutex_);
    if (loaded_) return backends_;
    const std::filesystem::path file = plugin_folder / (std::string(name_) + ".so");
    if (std::error_code ignored; !exists(file, ignored)) {
      throw InvalidArgument("this tensorway lacks " + file.filename().string() + "; building it needs " +
                            std::string(needs_));
    }
    Registry backends;
    load_plugin(file, backends);
    backends_ = std::move(backends);
    loaded_ = true;
    return backends_;
  }

 private:
  const std::string_view name_;
  const std::string_view needs_;
  mutable std::mutex mutex_;
  mutable std::atomic<bool> loaded_ = false;
  mutable Registry backends_;
};

class OnDemand final : public ChannelFactory {
 public:
  explicit OnDemand(const ChannelPlugin& declared)
      : declared_(declared), plugin_(declared.name, declared.needs) {}

  [[nodiscard]] std::string_view name() const override { return declared_.name; }
  [[nodiscard]] Reach reach() const override { return declared_.reach; }
  [[nodiscard]] bool carries(DeviceType source, DeviceType target) const override {
    return declared_.carries(source, target);
  }

  [[nodiscard]] Failure diagnose(const Config& config) const override {
    return attempt(ErrorKind::kInvalidArgument, [&] {
      // The better reason, if there is no GPU. A pipe does not ask: its end may have only CPU memory.
      if (!carries(DeviceType::kCpu, DeviceType::kCpu)) cuda_driver();
      if (const Failure failure = load().diagnose(config)) failure->raise();
    });
  }

  [[nodiscard]] std::string warning(const Config& config) const override {
    const char* queues = std::getenv("CUDA_DEVICE_MAX_CONNECTIONS");
    if (!carries(DeviceType::kCpu, DeviceType::kCpu) && queues != nullptr &&
        std::string_view(queues) == "1") {
      return "with CUDA_DEVICE_MAX_CONNECTIONS=1 all streams share one hardware queue, so a stream that "
             "waits "
             "can hold up every transfer; set it to 32";
    }
    return load().warning(config);
  }

  [[nodiscard]] bool needs_preparing() const override { return true; }
  void prepare(const Config& config) const override { load().prepare(config); }
  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    return load().create(host);
  }

 private:
  [[nodiscard]] const ChannelFactory& load() const { return plugin_.load().channel(name()); }

  const ChannelPlugin declared_;
  const LazyPlugin plugin_;
};

const LazyPlugin& cuda_plugin() {
  // Never destroyed, since buffers may be freed while the process exits.
  static const LazyPlugin& plugin = *new LazyPlugin("cuda", "the CUDA toolkit");
  return plugin;
}

}  // namespace

std::shared_ptr<const ChannelFactory> on_demand(const ChannelPlugin& plugin) {
  return std::make_shared<OnDemand>(plugin);
}

DeviceDriver& cuda_driver() { return cuda_plugin().load().driver(DeviceType::kCuda); }

bool cuda_driver_is_loaded() { return cuda_plugin().loaded(); }

}  // namespace tensorway::builtin
