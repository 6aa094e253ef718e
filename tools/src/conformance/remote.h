#pragma once

#include <nlohmann/json_fwd.hpp>

#include "conformance/local_end.h"
#include "conformance/report.h"

/// The protocol between `--connect` and `--listen`, on a pipe that carries nothing under test.
namespace tensorway::tools {

/// The command that listens at a URL.
class RemoteEnd final : public ServingEnd {
 public:
  RemoteEnd(const Config& config, RunSettings settings, std::string url);

  Capabilities capabilities() override;
  std::string start(const std::string& transport, const std::vector<std::string>& channels) override;
  std::string stop() override;
  void report_result(const Result& result) override;
  /// Tells the peer that it has all results.
  void finish();

 private:
  nlohmann::json call(const nlohmann::json& request);

  const RunSettings settings_;
  const std::string url_;
  Context context_;
  Pipe pipe_;
};

/// Prints its URL on stderr, and serves the first command that connects. Its results go into `report`.
void serve_one_run(const Config& config, const std::string& url, Report& report);

}  // namespace tensorway::tools
