#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdio>
#include <nlohmann/json.hpp>

#include "commands.h"
#include "echo.h"
#include "echo_process.h"
#include "settings.h"
#include "tensorway/backend/channel.h"
#include "tensorway/backend/process.h"
#include "tensorway/tensorway.h"

namespace tensorway::tools {
namespace {

using namespace std::chrono_literals;

constexpr Clock::duration kWarmUp = 50ms;
constexpr Clock::duration kTimePerSize = 700ms;
constexpr std::size_t kMinRounds = 7;

/// Where the buffers are.
struct Devices {
  /// Of this end and of the peer.
  Device first, second;
  bool exposed = false;
};

struct Row {
  std::size_t bytes = 0;
  std::size_t rounds = 0;
  double rtt_us = 0;
  double rtt_p99_us = 0;
  std::string route{};
  /// Only on a device.
  std::optional<CopyRates> copies{};

  [[nodiscard]] double gb_per_s() const { return 2.0 * static_cast<double>(bytes) / rtt_us / 1e3; }
};

std::vector<Clock::duration> run_rounds(EchoClient& client, Clock::duration time, std::size_t min_rounds) {
  std::vector<Clock::duration> samples;
  const Clock::time_point end = Clock::now() + time;
  while (samples.size() < min_rounds || Clock::now() < end) samples.push_back(client.timed_round());
  return samples;
}

/// By nearest rank, so always a time that was measured.
double percentile_us(std::vector<Clock::duration>& samples, std::size_t percent) {
  const auto nth = samples.begin() + static_cast<std::ptrdiff_t>((samples.size() * percent + 99) / 100 - 1);
  std::ranges::nth_element(samples, nth);
  return std::chrono::duration<double, std::micro>(*nth).count();
}

/// The channels whose `counter` grew between two snapshots of one pipe.
std::string channels_used(const PipeInfo& before, const PipeInfo& after, std::uint64_t ChannelUse::*counter) {
  std::vector<std::string> names;
  for (const ChannelUse& use : after.channels) {
    const auto earlier = std::ranges::find(before.channels, use.name, &ChannelUse::name);
    if (earlier != before.channels.end() && use.*counter > (*earlier).*counter) names.push_back(use.name);
  }
  return names.empty() ? "inline" : fmt::to_string(fmt::join(names, "+"));
}

Row measure(Context& context, Pipe& pipe, std::size_t size, Devices devices) {
  EchoClient client(context, pipe, size, devices.first, devices.second, devices.exposed);
  client.checked_round();
  run_rounds(client, kWarmUp, 1);
  const PipeInfo before = pipe.info();
  std::vector<Clock::duration> samples = run_rounds(client, kTimePerSize, kMinRounds);
  const PipeInfo after = pipe.info();
  client.checked_round();

  const std::string out = channels_used(before, after, &ChannelUse::bytes_sent);
  const std::string back = channels_used(before, after, &ChannelUse::bytes_received);
  return {.bytes = size,
          .rounds = samples.size(),
          .rtt_us = percentile_us(samples, 50),
          .rtt_p99_us = percentile_us(samples, 99),
          .route = out == back ? out : fmt::format("{} out, {} back", out, back),
          .copies = devices.first.is_cpu() ? std::nullopt
                                           : std::optional(time_copies(context, devices.first, size))};
}

std::string size_name(std::size_t bytes) {
  std::string_view unit = "B";
  for (const std::string_view larger : {"KiB", "MiB", "GiB"}) {
    if (bytes == 0 || bytes % 1024 != 0) break;
    bytes /= 1024;
    unit = larger;
  }
  return fmt::format("{} {}", bytes, unit);
}

void print_table(Context& context, Pipe& pipe, const std::vector<std::size_t>& sizes, Devices devices) {
  fmt::print("peer: {}\ntransport: {}\n\n", pipe.info().peer, pipe.info().transport);
  fmt::print("{:>10} {:>12} {:>12} {:>8} {:>9}  {}channel\n", "size", "median us", "p99 us", "GB/s", "rounds",
             devices.first.is_cpu() ? "" : "copy GB/s  pinned GB/s  ");
  for (const std::size_t size : sizes) {
    std::fflush(stdout);
    const Row row = measure(context, pipe, size, devices);
    const std::string copies =
        row.copies ? fmt::format("{:>9.3f} {:>12.3f}  ", row.copies->on_device, row.copies->pinned) : "";
    fmt::print("{:>10} {:>12.2f} {:>12.2f} {:>8.3f} {:>9}  {}{}\n", size_name(size), row.rtt_us,
               row.rtt_p99_us, row.gb_per_s(), row.rounds, copies, row.route);
  }
}

void print_json(Context& context, Pipe& pipe, const std::vector<std::size_t>& sizes, Devices devices) {
  auto rows = nlohmann::ordered_json::array();
  for (const std::size_t size : sizes) {
    const Row row = measure(context, pipe, size, devices);
    rows.push_back({{"bytes", row.bytes},
                    {"rtt_us", row.rtt_us},
                    {"rtt_p99_us", row.rtt_p99_us},
                    {"gb_per_s", row.gb_per_s()}});
    if (row.copies)
      rows.back().update({{"copy_gb_per_s", row.copies->on_device}, {"pinned_gb_per_s", row.copies->pinned}});
  }
  fmt::print("{}\n", rows.dump(2));
}

/// A channel is connected at first use, and small sizes would never use it.
void check_channel(Context& context, Pipe& pipe, Devices devices) {
  try {
    EchoClient(context, pipe, 2 * kMaxInlineBytes, devices.first, devices.second, false).checked_round();
  } catch (const Error& error) {
    throw Error(error.kind(),
                fmt::format("--channel {} is unusable: {}", context.config().channels[0], error.what()));
  }
}

void measure_against(const std::string& url, const Config& config, const BenchOptions& options,
                     Devices devices) {
  Context context(builtin_registry(), config);
  Pipe pipe = context.connect(url);
  pipe.connected().get();
  if (options.channel) check_channel(context, pipe, devices);
  (options.json ? print_json : print_table)(context, pipe, options.sizes, devices);
}

void serve_one_client(const std::string& url, const Config& config) {
  Context context(builtin_registry(), config);
  Listener listener = context.listen(url);
  fmt::print(stderr, "listening on {}\n", listener.url());
  Pipe pipe = listener.accept().get();
  listener.close();
  serve_echoes(context, pipe);
}

void restrict_to(Config& config, std::string_view key, const std::optional<std::string>& backend) {
  if (!backend) return;
  if (backend->find(',') != std::string::npos) {
    throw InvalidArgument(
        fmt::format("\"{}\" is a list; to allow several {}, set them in the configuration", *backend, key));
  }
  config.set(key, *backend);
}

/// Adds the channels that `cuda_staged` passes its chunks to, but none that could carry GPU memory itself.
void add_cpu_channels(Config& config, const std::vector<std::string>& configured) {
  const Registry registry = all_backends(config);
  for (const std::string& name : configured) {
    if (!registry.channel(name).carries(DeviceType::kCuda, DeviceType::kCuda))
      config.channels.push_back(name);
  }
}

}  // namespace

void bench(const BenchOptions& options) {
  Config config = Config::load();
  restrict_to(config, "transports", options.transport);
  const std::vector<std::string> configured = config.channels;
  restrict_to(config, "channels", options.channel);
  if (config.channels == std::vector<std::string>{"cuda_staged"}) add_cpu_channels(config, configured);
  const Registry registry = all_backends(config);
  if (options.listen) return serve_one_client(*options.listen, config);

  const Devices devices{parse_device(options.devices.front()), parse_device(options.devices.back()),
                        options.expose};
  if (options.channel &&
      !registry.channel(config.channels[0]).carries(devices.first.type, devices.second.type)) {
    throw InvalidArgument(fmt::format("--channel {} does not carry buffers from {} to {}; see --device",
                                      config.channels[0], to_string(devices.first),
                                      to_string(devices.second)));
  }
  std::ranges::for_each(options.sizes, check_fits_memory);
  if (options.connect) return measure_against(*options.connect, config, options, devices);

  // So that no other process can connect to the peer.
  config.secret = random_hex();
  const EchoProcess peer(config);
  measure_against(peer.url(), config, options, devices);
}

}  // namespace tensorway::tools
