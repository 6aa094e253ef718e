#pragma once

#include <string>

#include "commands.h"
#include "conformance/report.h"

namespace tensorway::tools {

/// The step that follows a pairing's cases: its processes close their contexts and exit.
inline constexpr std::string_view kClosingStep = "close";

/// A shell command that runs the case of `result` again as it ran here, with all settings but the secret.
std::string repeat_command(const ConformanceOptions& options, std::uint32_t seed, const Result& result);

}  // namespace tensorway::tools
