#pragma once

#include <optional>

#include "conformance/plan.h"

namespace tensorway::tools {

struct Result;

/// The end that serves the suite, as the driving end sees it. Belongs to the main thread. An `Error` concerns
/// one pairing; any other exception ends the run.
class ServingEnd {
 public:
  virtual ~ServingEnd() = default;

  virtual Capabilities capabilities() = 0;
  /// Starts a process that serves with these backends alone, and gives its URL.
  virtual std::string start(const std::string& transport, const std::vector<std::string>& channels) = 0;
  /// Ends that process, if there is one, and returns what went wrong as it ended.
  virtual std::string stop() = 0;
  virtual void report_result(const Result& /*result*/) {}
};

/// This machine, at either end of a run.
class LocalEnd final : public ServingEnd {
 public:
  /// Its processes listen on the host of `url`.
  LocalEnd(const Config& config, RunSettings settings, std::string url);

  Capabilities capabilities() override;
  std::string start(const std::string& transport, const std::vector<std::string>& channels) override;
  std::string stop() override;

  /// The settings of a process that uses these backends alone. Refuses one that is not configured.
  [[nodiscard]] Config config_for(const std::string& transport,
                                  const std::vector<std::string>& channels) const;
  /// Where that process might listen, best first.
  [[nodiscard]] std::vector<std::string> urls_for(const std::string& transport) const;

 private:
  [[nodiscard]] bool configured(BackendKind kind, const std::string& name) const;
  [[nodiscard]] Backend describe(BackendKind kind, const std::string& name) const;

  const Config config_;
  const Registry registry_;
  const RunSettings settings_;
  const std::string url_;
  std::optional<Worker> server_;
};

}  // namespace tensorway::tools
