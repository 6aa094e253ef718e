#include <fmt/core.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "commands.h"
#include "settings.h"
#include "tensorway/detail/user_key.h"
#include "tensorway/network.h"

namespace tensorway::tools {
namespace {

using Json = nlohmann::ordered_json;

std::string_view kind_name(BackendKind kind) {
  return kind == BackendKind::kTransport ? "transport" : "channel";
}

std::string describe_encryption(const Config& config) {
  std::string text = "Between hosts, traffic is encrypted by TLS 1.3 and authenticated by the secret";
  if (uses_certificates(config)) text += " and certificates";
  if (!encrypts_tcp_urls(config))
    text = "Traffic to and from tcp:// URLs is NOT encrypted, because transports lacks tls or lists tcp";
  for (const char* channel : {"ucx", "nccl"}) {
    if (std::ranges::count(config.channels, channel) > 0)
      text += fmt::format(". The channel {} is NOT encrypted", channel);
  }
  return text + '.';
}

void print_json(const Config& config, const Json& settings, const std::string& key_file,
                const std::vector<BackendStatus>& backends) {
  Json report{{"settings", settings},
              {"key_file", key_file},
              {"encrypted", encrypts_tcp_urls(config)},
              {"backends", Json::array()}};
  for (const BackendStatus& backend : backends) {
    report["backends"].push_back({{"name", backend.name},
                                  {"kind", kind_name(backend.kind)},
                                  {"usable", backend.usable},
                                  {"reason", backend.reason},
                                  {"warning", backend.warning}});
  }
  fmt::print("{}\n", report.dump(2, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace));
}

/// The backend's place in the configured order of preference.
std::string rank(const Config& config, const BackendStatus& backend) {
  const auto& names = backend.kind == BackendKind::kTransport ? config.transports : config.channels;
  const auto found = std::ranges::find(names, backend.name);
  return found == names.end() ? "no" : fmt::format("#{}", found - names.begin() + 1);
}

void print_tables(const Config& config, const Json& settings, const std::string& key_file,
                  const std::vector<BackendStatus>& backends) {
  constexpr std::string_view kSetting = "{:<21}{}\n";
  fmt::print(kSetting, "setting", "value");
  for (const auto& setting : settings.items()) fmt::print(kSetting, setting.key(), setting.value().dump());
  fmt::print("\n{}\n", describe_encryption(config));
  if (!key_file.empty()) fmt::print("No secret is configured, so the key in {} is used.\n", key_file);

  std::size_t width = std::string_view("backend").size();
  for (const BackendStatus& backend : backends) width = std::max(width, backend.name.size());
  const auto print_row = [width](std::string_view kind, std::string_view name, const auto&... cells) {
    const std::string row = fmt::format("{:<10} {:<{}}  {:<11} {:<7} {}", kind, name, width, cells...);
    fmt::print("{}\n", row.substr(0, row.find_last_not_of(' ') + 1));
  };
  fmt::print("\n");
  print_row("kind", "backend", "configured", "usable", "reason");
  for (const BackendStatus& backend : backends) {
    print_row(kind_name(backend.kind), backend.name, rank(config, backend), backend.usable ? "yes" : "no",
              backend.reason);
  }
  for (const BackendStatus& backend : backends) {
    if (!backend.warning.empty()) fmt::print("warning: {}: {}\n", backend.name, backend.warning);
  }
}

}  // namespace

void doctor(const DoctorOptions& options) {
  const Config config = load_config(options.config_file);
  const Registry registry = all_backends(config);
  const Json settings = Json::parse(config.to_json());
  const std::vector<BackendStatus> backends = registry.diagnose(config);
  const std::string key_file = config.secret.empty() ? detail::load_user_key().file.string() : "";
  if (options.json) {
    print_json(config, settings, key_file, backends);
  } else {
    print_tables(config, settings, key_file, backends);
  }
}

}  // namespace tensorway::tools
