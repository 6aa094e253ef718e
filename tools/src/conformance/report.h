#pragma once

#include <cstdint>
#include <iosfwd>
#include <string>
#include <vector>

#include "tensorway/future.h"

namespace tensorway::tools {

/// The values travel between the two ends.
enum class Status { kPassed, kFailed, kSkipped };

/// One case on one path.
struct Result {
  std::string transport;
  std::string channel;
  /// Of the driving end, then of the serving end.
  std::string device;
  std::string peer_device;
  std::string name{};
  Status status = Status::kPassed;
  /// Why it failed or was skipped.
  std::string reason{};
  /// Of a failure: the command that runs it again.
  std::string repeat{};
  double seconds = 0;

  [[nodiscard]] std::string devices() const { return device + "," + peer_device; }
  [[nodiscard]] std::string path() const { return transport + "/" + channel + "/" + devices(); }
};

/// The results of a run. Whatever a peer or a plugin has said, its texts are UTF-8 without control characters
/// other than newlines. Belongs to the main thread.
class Report {
 public:
  void begin(std::uint32_t seed);
  /// Shows where the run is, if stderr is a terminal.
  void show_progress(const Result& current) const;
  void add(Result result);
  /// `error` says why the run was cut short, if it was.
  void end(const std::string& error);

  [[nodiscard]] const std::vector<Result>& results() const { return results_; }
  [[nodiscard]] std::size_t count(Status status) const;
  [[nodiscard]] std::uint32_t seed() const { return seed_; }
  [[nodiscard]] double seconds() const { return seconds_; }
  [[nodiscard]] const std::string& error() const { return error_; }

  void print_json() const;

 private:
  std::uint32_t seed_ = 0;
  Clock::time_point began_ = Clock::now();
  double seconds_ = 0;
  std::vector<Result> results_;
  std::string error_;
};

/// The failures, then the matrix with the reasons for its skips.
void print_matrix(const Report& report);
void write_junit(const Report& report, std::ostream& out);

}  // namespace tensorway::tools
