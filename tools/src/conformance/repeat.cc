#include "conformance/repeat.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <unistd.h>

namespace tensorway::tools {
namespace {

std::string shell_word(std::string_view text) {
  constexpr std::string_view kPlain =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+.,:/@";
  if (!text.empty() && text.find_first_not_of(kPlain) == std::string_view::npos) return std::string(text);
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? "'\\''" : std::string(1, c);
  return word + "'";
}

/// The `TENSORWAY_*` assignments, which the user may have given for this one command only.
std::string setting_variables() {
  std::string text;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string_view assignment = *entry;
    const std::size_t value = assignment.find('=') + 1;
    if (assignment.starts_with("TENSORWAY_") && !assignment.starts_with("TENSORWAY_SECRET=") &&
        assignment.size() > value) {
      text += fmt::format("{}{} ", assignment.substr(0, value), shell_word(assignment.substr(value)));
    }
  }
  return text;
}

}  // namespace

std::string repeat_command(const ConformanceOptions& options, std::uint32_t seed, const Result& result) {
  std::string command = setting_variables() + "tensorway conformance";
  const auto add = [&](std::string_view option, const auto& value) {
    command += fmt::format(" {} {}", option, shell_word(fmt::to_string(value)));
  };
  if (options.connect) add("--connect", *options.connect);
  if (options.config_file) add("--config", *options.config_file);
  add("--transport", result.transport);
  add("--channel", result.channel);
  if (result.name != kClosingStep) {
    add("--device", result.devices());
    add("--case", result.name);
  } else {
    // Any of the cases before it may be the cause.
    if (!options.devices.empty()) add("--device", result.devices());
    if (!options.cases.empty()) add("--case", fmt::format("{}", fmt::join(options.cases, ",")));
  }
  add("--seed", seed);
  if (options.max_size != ConformanceOptions::kDefaultMaxSize) add("--max-size", options.max_size);
  if (options.timeout != ConformanceOptions::kDefaultTimeout) add("--timeout", options.timeout);
  return command;
}

}  // namespace tensorway::tools
