#include "tensorway/registry.h"

#include <fmt/format.h>

#include <algorithm>

#include "tensorway/backend/channel.h"

namespace tensorway {
namespace {

template <typename Backend>
using Backends = std::vector<std::shared_ptr<const Backend>>;

template <typename Backend>
std::vector<std::string> names_of(const Backends<Backend>& backends) {
  std::vector<std::string> names;
  for (const auto& backend : backends) names.emplace_back(backend->name());
  return names;
}

template <typename Backend>
void add_to(Backends<Backend>& backends, std::shared_ptr<const Backend> added, std::string_view kind) {
  if (!added) throw InvalidArgument(fmt::format("cannot register a null {}", kind));
  // Settings fold letter case and split at commas, so no other name could be selected.
  const std::string_view name = added->name();
  if (name.empty() || name.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-") != name.npos) {
    throw InvalidArgument(
        fmt::format("a {}'s name is made of a-z, 0-9, _ and -, which \"{}\" is not", kind, name));
  }
  if (std::ranges::count(names_of(backends), name) > 0)
    throw InvalidArgument(fmt::format("a {} named \"{}\" is already registered", kind, name));
  backends.push_back(std::move(added));
}

template <typename Backend>
const Backend& find_in(const Backends<Backend>& backends, std::string_view name, std::string_view kind) {
  for (const auto& backend : backends) {
    if (backend->name() == name) return *backend;
  }
  throw InvalidArgument(
      fmt::format("unknown {0} \"{1}\"; valid {0}s: {2}", kind, name, fmt::join(names_of(backends), ", ")));
}

BackendStatus status_of(const auto& backend, BackendKind kind, const Config& config) {
  const std::string name(backend.name());
  if (const Failure failure = backend.diagnose(config)) return {name, kind, false, failure->what()};
  if (backend.reach() == Reach::kNetwork) return {name, kind, true, ""};
  return {name, kind, true, backend.reach() == Reach::kHost ? "within one host" : "within one process"};
}

}  // namespace

void Registry::add(std::shared_ptr<const Transport> transport) {
  add_to(transports_, std::move(transport), "transport");
}

void Registry::add(std::shared_ptr<const ChannelFactory> channel) {
  add_to(channels_, std::move(channel), "channel");
}

void Registry::add(DeviceType type, std::function<DeviceDriver&()> driver, std::function<bool()> loaded) {
  if (type == DeviceType::kCpu || !driver)
    throw InvalidArgument("cannot register a null driver, or one for the CPU");
  if (!drivers_.emplace(type, Driver{std::move(driver), std::move(loaded)}).second)
    throw InvalidArgument(fmt::format("a driver for {} is already registered", to_string({type, 0})));
}

void Registry::configure(const Config& config) {
  for (std::shared_ptr<const Transport>& transport : transports_) {
    if (auto configured = transport->configured(config)) transport = std::move(configured);
  }
  for (std::shared_ptr<const ChannelFactory>& channel : channels_) {
    if (auto configured = channel->configured(config)) channel = std::move(configured);
  }
}

DeviceDriver& Registry::driver(DeviceType type) const {
  const auto found = drivers_.find(type);
  if (found == drivers_.end())
    throw InvalidArgument(fmt::format("no driver is registered for devices like {}", to_string({type, 0})));
  return found->second.get();
}

void Registry::empty_device_caches(Timeout limit) const {
  for (const auto& [type, driver] : drivers_) {
    if (driver.loaded && driver.loaded())
      attempt(ErrorKind::kInvalidArgument, [&get = driver.get, limit] { get().empty_cache(limit); });
  }
}

std::vector<std::string> Registry::names(BackendKind kind) const {
  return kind == BackendKind::kTransport ? names_of(transports_) : names_of(channels_);
}

const Transport& Registry::transport(std::string_view name) const {
  return find_in(transports_, name, "transport");
}

const ChannelFactory& Registry::channel(std::string_view name) const {
  return find_in(channels_, name, "channel");
}

std::vector<BackendStatus> Registry::diagnose(const Config& config) const {
  std::vector<BackendStatus> all;
  for (const auto& transport : transports_)
    all.push_back(status_of(*transport, BackendKind::kTransport, config));
  for (const auto& channel : channels_) {
    BackendStatus& status = all.emplace_back(status_of(*channel, BackendKind::kChannel, config));
    if (status.usable) status.warning = channel->warning(config);
  }
  return all;
}

}  // namespace tensorway
