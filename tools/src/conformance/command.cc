#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <fstream>
#include <random>

#include "commands.h"
#include "conformance/remote.h"
#include "conformance/runner.h"
#include "settings.h"
#include "tensorway/backend/process.h"

namespace tensorway::tools {
namespace {

void check_names(const ConformanceOptions& options, const Registry& registry) {
  for (const std::string& name : options.transports) static_cast<void>(registry.transport(name));
  for (const std::string& name : options.channels) static_cast<void>(registry.channel(name));

  std::vector<std::string> known{std::string(conformance::kTrial)};
  const auto is_known = [&](const std::string& name) {
    return std::ranges::find(known, name) != known.end();
  };
  for (const Device device : {Device(), Device{DeviceType::kCuda}}) {
    for (const std::string& name : conformance::case_names({.device = device})) {
      if (!is_known(name)) known.push_back(name);
    }
  }
  for (const std::string& name : options.cases) {
    if (!is_known(name))
      throw InvalidArgument(
          fmt::format("unknown case \"{}\"; valid cases: {}", name, fmt::join(known, ", ")));
  }
}

void drive_run(const ConformanceOptions& options, Config config, Report& report) {
  check_names(options, all_backends(config));
  std::vector<Device> devices;
  std::ranges::transform(options.devices, std::back_inserter(devices), parse_device);
  const RunSettings settings{.salt = random_hex(),
                             .seed = options.seed.value_or(std::random_device()()),
                             .max_size = options.max_size,
                             .timeout_ms = std::llround(options.timeout * 1000),
                             .transports = options.transports,
                             .channels = options.channels};
  report.begin(settings.seed);

  if (!options.connect) config.secret = random_hex();
  LocalEnd host(config, settings, "tcp://127.0.0.1:0");
  std::optional<RemoteEnd> remote;
  if (options.connect) remote.emplace(config, settings, *options.connect);
  const Capabilities own = host.capabilities();
  Runner runner(options, settings, host, remote ? static_cast<ServingEnd&>(*remote) : host, report);
  for (const Pairing& pairing :
       make_plan(settings, devices, own, remote ? remote->capabilities() : own, !remote))
    runner.run(pairing);
  if (remote) remote->finish();
}

/// Returns why the run is invalid whatever its results, or nothing.
std::string run_into(Report& report, const ConformanceOptions& options) {
  try {
    const Config config = load_config(options.config_file);
    if (options.listen) {
      static_cast<void>(all_backends(config));
      serve_one_run(config, *options.listen, report);
    } else {
      drive_run(options, config, report);
    }
  } catch (const std::exception& error) {
    return error.what();
  }
  return report.count(Status::kSkipped) == report.results().size() ? "nothing ran: every path was skipped"
                                                                   : "";
}

}  // namespace

void check_conformance(const ConformanceOptions& options) {
  // Some cases block a stream, and need a transfer to pass it. The processes that run them inherit this.
  setenv("CUDA_DEVICE_MAX_CONNECTIONS", "32", /*replace=*/0);
  // Opened first: a wrong path should not cost a run, nor should an earlier run's file outlive a killed one.
  std::ofstream junit;
  const auto check_junit = [&] {
    if (!junit)
      throw InvalidArgument(fmt::format("cannot write {}: {}", *options.junit_file, describe_errno(errno)));
  };
  if (options.junit_file) junit.open(*options.junit_file);
  check_junit();

  Report report;
  report.end(run_into(report, options));
  if (!report.results().empty()) options.json ? report.print_json() : print_matrix(report);
  std::fflush(stdout);
  if (options.junit_file) {
    write_junit(report, junit);
    junit.close();
    check_junit();
  }
  if (!report.error().empty()) throw std::runtime_error(report.error());
  if (const std::size_t failed = report.count(Status::kFailed); failed > 0)
    throw std::runtime_error(
        fmt::format("{} of {} cases failed", failed, failed + report.count(Status::kPassed)));
}

}  // namespace tensorway::tools
