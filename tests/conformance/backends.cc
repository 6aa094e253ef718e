#include "conformance/backends.h"

namespace tensorway::test {

Config make_config(const Settings& settings) {
  Config config = Config::defaults();
  for (const std::string& setting : settings) {
    const std::size_t equals = setting.find('=');
    config.set(setting.substr(0, equals), setting.substr(equals + 1));
  }
  return config;
}

Settings Backends::settings() const {
  Settings result{"transports=" + (transport == "tcp" ? transport : transport + ",tcp"),
                  "channels=" + channel};
  // Under Yama a child may not read its parent otherwise.
  if (channel == "cma") result.emplace_back("cma_allow_ptrace=true");
  return result;
}

std::string Backends::obstacle() const {
  for (const BackendStatus& status : builtin_registry().diagnose(make_config(settings()))) {
    // Only cma depends on the machine's policy. Any other backend that is unusable must fail its tests.
    if (status.name == "cma" && channel == "cma" && !status.usable)
      return "cma is unusable: " + status.reason;
  }
  return {};
}

std::vector<Backends> backends_between_processes() {
  const Registry registry = builtin_registry();
  std::vector<Backends> pairs;
  for (const std::string& transport : registry.names(BackendKind::kTransport)) {
    for (const char* channel : {"cma", "shm", "basic"}) pairs.push_back({transport, channel});
  }
  return pairs;
}

}  // namespace tensorway::test
