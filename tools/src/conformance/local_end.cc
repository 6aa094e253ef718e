#include "conformance/local_end.h"

#include <algorithm>

#include "settings.h"
#include "tensorway/backend/channel.h"
#include "tensorway/detail/user_key.h"
#include "tensorway/network.h"

namespace tensorway::tools {

LocalEnd::LocalEnd(const Config& config, RunSettings settings, std::string url)
    : config_(config), registry_(all_backends(config)), settings_(std::move(settings)), url_(std::move(url)) {
  check_fits_memory(settings_.max_size);
}

// With the default list, every backend is tested. With any other, only those that it names.
bool LocalEnd::configured(BackendKind kind, const std::string& name) const {
  const auto list = kind == BackendKind::kTransport ? &Config::transports : &Config::channels;
  const std::vector<std::string>& listed = config_.*list;
  return listed == Config::defaults().*list || std::ranges::find(listed, name) != listed.end();
}

Backend LocalEnd::describe(BackendKind kind, const std::string& name) const {
  Backend backend{.name = name, .configured = configured(kind, name)};
  if (kind == BackendKind::kTransport) {
    backend.reach = registry_.transport(name).reach();
    return backend;
  }
  const ChannelFactory& channel = registry_.channel(name);
  const auto both_ways = [&](DeviceType one, DeviceType other) {
    return channel.carries(one, other) && channel.carries(other, one);
  };
  backend.reach = channel.reach();
  backend.links_with_gpus = {both_ways(DeviceType::kCpu, DeviceType::kCpu),
                             both_ways(DeviceType::kCpu, DeviceType::kCuda),
                             both_ways(DeviceType::kCuda, DeviceType::kCuda)};
  return backend;
}

Capabilities LocalEnd::capabilities() {
  std::optional<Worker> worker;
  const auto probe = [&]() -> Worker& {
    return worker ? *worker : worker.emplace(config_, settings_.timeout());
  };
  Capabilities found;
  bool needs_gpus = false;
  for (const BackendKind kind : {BackendKind::kTransport, BackendKind::kChannel}) {
    for (const std::string& name : registry_.names(kind)) {
      const bool channel = kind == BackendKind::kChannel;
      Backend& backend = (channel ? found.channels : found.transports).emplace_back(describe(kind, name));
      if (!backend.configured || !settings_.include(kind, name)) continue;
      needs_gpus |= channel && (backend.links_with_gpus[1] || backend.links_with_gpus[2]);
      if (const Failure failure = attempt(ErrorKind::kInvalidArgument,
                                          [&] { backend.obstacle = probe().diagnose(kind, name); })) {
        backend.fault = failure->what();
        worker.reset();
      }
    }
  }
  if (const Failure failure =
          needs_gpus ? attempt(ErrorKind::kInvalidArgument, [&] { found.gpus = probe().find_gpus(); })
                     : Failure())
    throw Error(failure->kind(), std::string("looking for GPUs: ") + failure->what());
  return found;
}

Config LocalEnd::config_for(const std::string& transport, const std::vector<std::string>& channels) const {
  const auto allowed = [this](const std::string& name) { return configured(BackendKind::kChannel, name); };
  if (!configured(BackendKind::kTransport, transport) || !std::ranges::all_of(channels, allowed))
    throw InvalidArgument("the peer asks for a backend that is not configured");
  Config config = config_;
  config.secret = (config.secret.empty() ? detail::load_user_key().text : config.secret) + settings_.salt;
  config.transports = {transport};
  config.channels = channels;
  // The cases go right up to the default limits.
  const Config defaults = Config::defaults();
  for (const auto limit : {&Config::max_frame_bytes, &Config::max_buffers, &Config::max_queued_messages,
                           &Config::max_queued_bytes})
    config.*limit = defaults.*limit;
  // The cases provoke warnings, and the report has those that matter.
  if (config.log == LogLevel::kWarning) config.log = LogLevel::kError;
  return config;
}

// A transport that cannot listen at HOST:PORT is reached as in a job: the pipe is dialled by a tcp:// URL,
// and then moves to it.
std::vector<std::string> LocalEnd::urls_for(const std::string& transport) const {
  const std::string host = Url::parse(url_).host;
  const auto by = [&](const std::string& scheme) {
    return Url::of(scheme, host.empty() ? "127.0.0.1" : host).text();
  };
  if (registry_.transport(transport).reach() != Reach::kNetwork) return {by("tcp")};
  return {by(transport), by("tcp")};
}

std::string LocalEnd::start(const std::string& transport, const std::vector<std::string>& channels) {
  return server_.emplace(config_for(transport, channels), settings_.timeout()).serve(urls_for(transport));
}

std::string LocalEnd::stop() {
  std::string problem = server_ ? server_->stop() : "";
  server_.reset();
  return problem;
}

}  // namespace tensorway::tools
