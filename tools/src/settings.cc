#include "settings.h"

#include <fmt/core.h>
#include <unistd.h>

#include <charconv>

#include "tensorway/backend/plugin.h"
#include "tensorway/tensorway.h"

namespace tensorway::tools {

Config load_config(const std::optional<std::string>& file) {
  return file ? Config::load(*file) : Config::load();
}

Registry all_backends(const Config& config) {
  Registry registry = builtin_registry();
  config.validate(registry);
  load_plugins(config, registry);
  return registry;
}

Device parse_device(const std::string& text) {
  if (text == "cpu") return {};
  Device device{DeviceType::kCuda, 0};
  if (text == "cuda") return device;
  if (text.starts_with("cuda:")) {
    const char* const end = text.data() + text.size();
    const auto parsed = std::from_chars(text.data() + 5, end, device.index);
    if (parsed.ec == std::errc() && parsed.ptr == end) return device;
  }
  throw InvalidArgument(fmt::format("--device is cpu, cuda or cuda:N, not \"{}\"", text));
}

void check_fits_memory(std::size_t size) {
  // Three buffers when both ends share the machine, and room for the system.
  const auto limit = static_cast<std::size_t>(sysconf(_SC_PHYS_PAGES) / 4 * sysconf(_SC_PAGESIZE));
  if (size > limit) {
    throw InvalidArgument(fmt::format(
        "a size of {} bytes is over the limit of {}, a quarter of this machine's memory", size, limit));
  }
}

}  // namespace tensorway::tools
