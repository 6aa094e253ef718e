#pragma once

#include <cstddef>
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

struct BenchOptions {
  std::optional<std::string> transport;
  std::optional<std::string> channel;
  std::vector<std::size_t> sizes{8, 4 << 10, 64 << 10, 1 << 20, 16 << 20, 256 << 20};
  std::optional<std::string> listen;
  std::optional<std::string> connect;
  /// This end's, and then the peer's if it is another.
  std::vector<std::string> devices{"cpu"};
  bool json = false;
};

void bench(const BenchOptions& options);

}  // namespace tensorway::tools
