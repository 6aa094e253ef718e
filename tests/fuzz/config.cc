// Settings as variables and as a file, and URLs. The only error for any of them is `InvalidArgument`.

#include <sys/mman.h>
#include <unistd.h>

#include "fuzz/target.h"
#include "tcp/tcp.h"
#include "tensorway/backend/process.h"
#include "tensorway/channels.h"
#include "tensorway/tensorway.h"

namespace tensorway::fuzz {
namespace {

enum Source : std::uint8_t { kVariable, kFile, kUrl, kSources };

struct WellFormed {};

/// Reads an address as tcp does, and dials nothing.
class AddressReader final : public Transport {
 public:
  [[nodiscard]] std::string_view name() const override { return "tcp"; }
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }
  [[nodiscard]] Failure diagnose(const Config& /*config*/) const override { return std::nullopt; }

  [[nodiscard]] std::unique_ptr<Acceptor> listen(std::string_view address,
                                                 const Config& /*config*/) const override {
    const transports::HostAndPort parts = transports::split_address(name(), address);
    const std::string again = tcp_url(parts.host, parts.port).substr(std::string_view("tcp://").size());
    const transports::HostAndPort same = transports::split_address(name(), again);
    check(same.host == parts.host && same.port == parts.port, "an address survives being written");
    check(parts.host.find('\0') == std::string::npos, "the resolver sees the whole of a host's name");
    throw WellFormed();
  }

  [[nodiscard]] std::unique_ptr<Connection> connect(Engine& /*engine*/, std::string_view /*address*/,
                                                    Load /*load*/) const override {
    throw InvalidArgument("nothing is dialled here");
  }
};

void read_url(std::string_view url) {
  static Context context = [] {
    Registry registry;
    registry.add(std::make_shared<AddressReader>());
    registry.add(channels::basic());
    Config config = Config::defaults();
    config.transports = {"tcp"};
    config.channels = {"basic"};
    return Context(registry, config);
  }();
  static_cast<void>(context.listen(url));
}

Config read_file(std::string_view contents) {
  const Fd file = Fd::open([] { return memfd_create("fuzz", MFD_CLOEXEC); });
  check(file && write(file.get(), contents.data(), contents.size()) == std::ssize(contents),
        "there is room for a file");
  return Config::load("/proc/self/fd/" + std::to_string(file.get()));
}

bool run_config(std::string_view input) try {
  const int source = take<std::uint8_t>(input) % kSources;
  if (source == kUrl) {
    read_url(input);
    return true;
  }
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
} catch (const WellFormed&) {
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
