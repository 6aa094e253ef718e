#include "tensorway/rpc/status.h"

#include <fmt/core.h>

#include "commands.h"
#include "settings.h"
#include "tensorway/tensorway.h"

namespace tensorway::tools {

void status(const StatusOptions& options) {
  const Config config = load_config(options.config_file);
  const auto timeout = std::chrono::ceil<Clock::duration>(std::chrono::duration<double>(options.timeout));
  const std::string json = rpc::group_status(options.url, builtin_registry(), config, timeout);
  fmt::print("{}", options.json ? json + '\n' : rpc::format_status(json));
}

}  // namespace tensorway::tools
