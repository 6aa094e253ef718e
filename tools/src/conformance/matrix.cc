// The report for a reader.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>

#include "conformance/report.h"

namespace tensorway::tools {
namespace {

/// A broken backend fails most cases, in much the same words.
constexpr std::size_t kFailuresInFull = 3;

/// Adds `item` unless it is there.
template <typename T>
std::size_t index_or_add(std::vector<T>& items, const T& item) {
  const std::size_t index = std::ranges::find(items, item) - items.begin();
  if (index == items.size()) items.push_back(item);
  return index;
}

std::string indented(const std::string& text) {
  std::string result = "  ";
  for (const char c : text) result += c == '\n' ? "\n  " : std::string(1, c);
  return result;
}

void print_failures(const std::vector<Result>& results) {
  std::vector<std::string> paths;
  std::map<std::size_t, std::vector<const Result*>> failures;
  for (const Result& result : results) {
    if (result.status == Status::kFailed) failures[index_or_add(paths, result.path())].push_back(&result);
  }
  for (const auto& [path, failed] : failures) {
    std::vector<std::string> others;
    for (std::size_t i = 0; i < failed.size(); ++i) {
      if (i >= kFailuresInFull) {
        others.push_back(failed[i]->name);
        continue;
      }
      fmt::print("FAILED {} {}\n{}\n{}\n\n", paths[path], failed[i]->name, indented(failed[i]->reason),
                 indented("repeat: " + failed[i]->repeat));
    }
    if (!others.empty()) fmt::print("FAILED {} also: {}\n\n", paths[path], fmt::join(others, ", "));
  }
}

struct Cell {
  std::size_t passed = 0;
  std::size_t failed = 0;
  std::string skip_reason;

  /// Enters its reason in `notes`.
  std::string text(std::vector<std::string>& notes) const {
    if (failed > 0) return fmt::format("{} of {} FAILED", failed, failed + passed);
    if (passed > 0) return fmt::format("{} passed", passed);
    return skip_reason.empty() ? "-" : fmt::format("skipped [{}]", index_or_add(notes, skip_reason) + 1);
  }
};

void print_columns(const std::vector<std::vector<std::string>>& table) {
  std::vector<std::size_t> widths(table.front().size());
  for (const auto& row : table) {
    for (std::size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  for (const auto& row : table) {
    for (std::size_t i = 0; i + 1 < row.size(); ++i) fmt::print("{:<{}}  ", row[i], widths[i]);
    fmt::print("{}\n", row.back());
  }
}

}  // namespace

void print_matrix(const Report& report) {
  print_failures(report.results());

  std::vector<std::vector<std::string>> rows;
  std::vector<std::string> transports;
  std::map<std::pair<std::size_t, std::size_t>, Cell> cells;
  for (const Result& result : report.results()) {
    Cell& cell = cells[{index_or_add(rows, {result.channel, result.devices()}),
                        index_or_add(transports, result.transport)}];
    if (result.status == Status::kSkipped) {
      cell.skip_reason = result.reason;
    } else {
      ++(result.status == Status::kPassed ? cell.passed : cell.failed);
    }
  }
  std::vector<std::string> notes;
  for (std::size_t row = 0; row < rows.size(); ++row) {
    for (std::size_t column = 0; column < transports.size(); ++column)
      rows[row].push_back(cells[{row, column}].text(notes));
  }
  transports.insert(transports.begin(), {"channel", "devices"});
  rows.insert(rows.begin(), transports);
  print_columns(rows);

  if (!notes.empty()) fmt::print("\n");
  for (std::size_t i = 0; i < notes.size(); ++i) fmt::print("[{}] {}\n", i + 1, notes[i]);
  fmt::print("\n{} passed, {} failed, {} skipped in {:.1f} s with seed {}\n", report.count(Status::kPassed),
             report.count(Status::kFailed), report.count(Status::kSkipped), report.seconds(), report.seed());
}

}  // namespace tensorway::tools
