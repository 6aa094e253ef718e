// Settings as variables and as a file, and URLs. The only error for any of them is `InvalidArgument`.

#include <sys/mman.h>
#include <unistd.h>

#include "fuzz/target.h"
#include "tensorway/backend/process.h"
#include "tensorway/tensorway.h"

namespace tensorway::fuzz {
namespace {

enum Source : std::uint8_t { kVariable, kFile, kUrl, kSources };

bool read_url(std::string_view text) {
  const Url url = Url::parse(text);
  check(url.address.empty() || url.text() == text, "a URL keeps its spelling");
  if (url.host.empty()) return false;
  const Url again = Url::of(url.scheme, url.host, url.port);
  check(again.host == url.host && again.port == url.port, "an address survives being written");
  check(url.host.find('\0') == std::string::npos, "the resolver sees the whole of a host's name");
  return true;
}

Config read_file(std::string_view contents) {
  const Fd file = Fd::open([] { return memfd_create("fuzz", MFD_CLOEXEC); });
  check(file && write(file.get(), contents.data(), contents.size()) == std::ssize(contents),
        "there is room for a file");
  return Config::load("/proc/self/fd/" + std::to_string(file.get()));
}

bool run_config(std::string_view input) try {
  const int source = take<std::uint8_t>(input) % kSources;
  if (source == kUrl) return read_url(input);
  Config config = source == kFile ? read_file(input) : Config::defaults();
  if (source == kVariable) {
    const std::string_view key = take_part(input);
    config.set(key, input);
  }
  check(config.to_json().starts_with('{'), "whatever is accepted can be shown");
  static const Registry registry = builtin_registry();
  config.plugins.clear();
  config.validate(registry);
  return true;
} catch (const InvalidArgument&) {
  return false;
}

std::vector<std::string> config_seeds() {
  std::vector<std::string> seeds{
      u8(kUrl) + "tcp://node3:9000", u8(kUrl) + "tcp://[::1]:0",
      u8(kFile) +
          "transports = [\"tcp\"]\nsecret = 'x'\nspin_us = 1.5\ncopy_threads = 3\ncma_allow_ptrace = true\n"};
  for (const auto& [key, value] :
       std::vector<std::pair<std::string, std::string>>{{"channels", "shm, basic"},
                                                        {"interface", "lo"},
                                                        {"log", "Debug"},
                                                        {"connect_timeout_s", "1e3"},
                                                        {"receive_window", "1.5 GiB"},
                                                        {"max_buffers", "100"},
                                                        {"cuda_ipc_outbox", "8MiB"},
                                                        {"host_id", "x"}}) {
    seeds.push_back((u8(kVariable) + key).append(kSeparator).append(value));
  }
  return seeds;
}

const Registration kConfig("config", {config_seeds, run_config, 5000});

}  // namespace
}  // namespace tensorway::fuzz
