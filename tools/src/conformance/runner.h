#pragma once

#include <optional>
#include <set>
#include <tuple>

#include "commands.h"
#include "conformance/local_end.h"
#include "conformance/report.h"

namespace tensorway::tools {

/// Drives the cases, with a process at each end that a failure replaces. Belongs to the main thread.
class Runner {
 public:
  Runner(const ConformanceOptions& options, const RunSettings& settings, const LocalEnd& host,
         ServingEnd& peer, Report& report)
      : options_(options), settings_(settings), host_(host), peer_(peer), report_(report) {}

  void run(const Pairing& pairing);

 private:
  /// Whether each device is the CPU, and whether they have the same index.
  using PairKind = std::tuple<bool, bool, bool>;

  [[nodiscard]] PairKind kind_of(const DevicePair& pair) const;
  [[nodiscard]] std::vector<std::string> cases_for(const DevicePair& pair) const;
  void run_path(const Pairing& pairing, const DevicePair& pair);
  conformance::Verdict run_case(const Pairing& pairing, const DevicePair& pair, const std::string& name);
  conformance::Verdict drive(const Pairing& pairing, const DevicePair& pair, const std::string& name);
  /// Returns what went wrong as the two processes ended, a line each.
  std::string stop_processes();
  void record(Result result, Status status, const std::string& reason);

  const ConformanceOptions& options_;
  const RunSettings& settings_;
  const LocalEnd& host_;
  ServingEnd& peer_;
  Report& report_;

  std::optional<Worker> driver_;
  std::string url_;
  /// Of the current pairing: the kinds of pair that have had the whole suite, and the last case that passed.
  std::set<PairKind> covered_;
  std::optional<Result> last_passed_;
};

}  // namespace tensorway::tools
