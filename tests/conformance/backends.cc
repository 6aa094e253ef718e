#include "conformance/backends.h"

#include "tensorway/backend/channel.h"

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
  Settings result{"transports=" + (transport == "shm" ? "shm,tcp" : transport), "channels=" + channel};
  // Under Yama a child may not read its parent otherwise.
  if (channel == "cma") result.emplace_back("cma_allow_ptrace=true");
  if (channel == "striped") result.insert(result.end(), {"stripes=3", "io_threads=2"});
  return result;
}

std::string Backends::obstacle() const {
  // Only cma depends on the machine's policy. Any other backend that is unusable must fail its tests.
  if (channel != "cma") return {};
  const Failure failure = builtin_registry().channel(channel).diagnose(make_config(settings()));
  return failure ? std::string("cma is unusable: ") + failure->what() : std::string();
}

std::vector<Backends> backends_between_processes() {
  std::vector<Backends> pairs;
  // tests/tls has tls with basic.
  for (const char* transport : {"shm", "tcp"}) {
    for (const char* channel : {"cma", "shm", "basic"}) pairs.push_back({transport, channel});
  }
  for (const char* transport : {"shm", "tcp", "tls"}) pairs.push_back({transport, "striped"});
  return pairs;
}

}  // namespace tensorway::test
