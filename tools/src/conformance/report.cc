#include "conformance/report.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>

#include "conformance/json.h"

namespace tensorway::tools {
namespace {

/// How many bytes at the start of `text` make a character that would command a terminal, or that XML forbids.
std::size_t unprintable_prefix(std::string_view text) {
  const auto byte = [&](std::size_t index) { return static_cast<unsigned char>(text[index]); };
  if ((byte(0) < 0x20 && byte(0) != '\n') || byte(0) == 0x7F) return 1;
  if (byte(0) == 0xC2 && byte(1) < 0xA0) return 2;
  return text.starts_with("\xEF\xBF\xBE") || text.starts_with("\xEF\xBF\xBF") ? 3 : 0;
}

std::string printable(const std::string& given) {
  const std::string text = nlohmann::json::parse(dump_leniently(given));
  std::string result;
  for (std::size_t i = 0; i < text.size();) {
    const std::size_t bad = unprintable_prefix(std::string_view(text).substr(i));
    result += bad > 0 ? "\uFFFD" : text.substr(i, 1);
    i += std::max<std::size_t>(bad, 1);
  }
  return result;
}

/// Replaces the terminal's current line.
void show_line(const std::string& text) {
  winsize size{};
  if (ioctl(STDERR_FILENO, TIOCGWINSZ, &size) != 0) return;
  // A line that wraps could not be replaced.
  fmt::print(stderr, "\r{}\x1b[K", text.substr(0, (size.ws_col > 0 ? size.ws_col : 80) - 1));
}

std::string_view status_name(Status status) {
  if (status == Status::kPassed) return "passed";
  return status == Status::kSkipped ? "skipped" : "failed";
}

double to_milliseconds(double seconds) { return std::round(seconds * 1000) / 1000; }

}  // namespace

void Report::begin(std::uint32_t seed) {
  seed_ = seed;
  began_ = Clock::now();
}

void Report::show_progress(const Result& current) const {
  show_line(printable(fmt::format("{} passed, {} failed: {} {}", count(Status::kPassed),
                                  count(Status::kFailed), current.path(), current.name)));
}

void Report::add(Result result) {
  for (std::string* text : {&result.transport, &result.channel, &result.device, &result.peer_device,
                            &result.name, &result.reason, &result.repeat}) {
    *text = printable(*text);
  }
  if (result.status != Status::kPassed && result.status != Status::kSkipped) result.status = Status::kFailed;
  result.seconds = to_milliseconds(result.seconds);
  results_.push_back(std::move(result));
}

void Report::end(const std::string& error) {
  show_line("");
  error_ = printable(error);
  seconds_ = to_milliseconds(std::chrono::duration<double>(Clock::now() - began_).count());
}

std::size_t Report::count(Status status) const {
  return std::ranges::count(results_, status, &Result::status);
}

void Report::print_json() const {
  auto results = nlohmann::json::array();
  for (const Result& result : results_) {
    results.push_back({{"transport", result.transport},
                       {"channel", result.channel},
                       {"device", result.device},
                       {"peer_device", result.peer_device},
                       {"case", result.name},
                       {"status", status_name(result.status)},
                       {"reason", result.reason},
                       {"repeat", result.repeat},
                       {"seconds", result.seconds}});
  }
  fmt::print("{}\n", dump_leniently({{"seed", seed_},
                                     {"passed", count(Status::kPassed)},
                                     {"failed", count(Status::kFailed)},
                                     {"skipped", count(Status::kSkipped)},
                                     {"seconds", seconds_},
                                     {"error", error_},
                                     {"results", results}},
                                    2));
}

}  // namespace tensorway::tools
