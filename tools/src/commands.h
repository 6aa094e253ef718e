#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

/// The subcommands of `tensorway`. They print their results and throw their errors.
namespace tensorway::tools {

struct DoctorOptions {
  std::optional<std::string> config_file;
  bool json = false;
};

void doctor(const DoctorOptions& options);

struct StatusOptions {
  std::string url;
  std::optional<std::string> config_file;
  /// Seconds for each worker to answer.
  double timeout = 2;
  bool json = false;
};

void status(const StatusOptions& options);

struct BenchOptions {
  std::optional<std::string> transport;
  std::optional<std::string> channel;
  std::vector<std::size_t> sizes{8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20};
  std::optional<std::string> listen;
  std::optional<std::string> connect;
  /// This end's, and then the peer's if it is another.
  std::vector<std::string> devices{"cpu"};
  bool expose = false;
  bool json = false;
};

void bench(const BenchOptions& options);

struct ConformanceOptions {
  static constexpr std::size_t kDefaultMaxSize = std::size_t{256} << 20;
  static constexpr double kDefaultTimeout = 20;

  std::optional<std::string> listen;
  std::optional<std::string> connect;
  std::optional<std::string> config_file;
  std::optional<std::string> junit_file;
  bool json = false;
  std::optional<std::uint32_t> seed;
  /// Each narrows the run down, unless it is empty.
  std::vector<std::string> transports;
  std::vector<std::string> channels;
  std::vector<std::string> cases;
  /// This end's, and then the peer's if it is another.
  std::vector<std::string> devices;
  std::size_t max_size = kDefaultMaxSize;
  /// Seconds for one case.
  double timeout = kDefaultTimeout;
};

void check_conformance(const ConformanceOptions& options);

/// The subcommand with which `check_conformance` starts the processes that touch backends.
inline constexpr const char* kWorkerCommand = "conformance-worker";
void work_for_conformance();

}  // namespace tensorway::tools
