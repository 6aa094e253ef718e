#include "conformance/runner.h"

#include <fmt/core.h>

#include <algorithm>

#include "conformance/repeat.h"

namespace tensorway::tools {
namespace {

using conformance::kTrial;
using conformance::Verdict;

Result result_of(const Pairing& pairing, const DevicePair& pair, std::string_view name) {
  return {pairing.transport, pairing.channels.front(), to_string(pair.own), to_string(pair.peer),
          std::string(name)};
}

std::string line_about(std::string_view end, const std::string& problem) {
  return problem.empty() ? "" : fmt::format("\n  {} end: {}", end, problem);
}

std::string headline(std::string_view name, std::uint32_t seed) {
  return fmt::format("{} failed with seed {}", name, seed);
}

}  // namespace

void Runner::run(const Pairing& pairing) {
  covered_.clear();
  last_passed_.reset();
  for (const DevicePair& pair : pairing.devices) run_path(pairing, pair);
  if (!driver_) return;

  Result closing = last_passed_.value_or(result_of(pairing, pairing.devices.back(), ""));
  closing.name = kClosingStep;
  report_.show_progress(closing);
  const Clock::time_point began = Clock::now();
  const std::string problems = stop_processes();
  closing.seconds = std::chrono::duration<double>(Clock::now() - began).count();
  if (!problems.empty())
    return record(closing, Status::kFailed, headline(kClosingStep, settings_.seed) + problems);
  if (last_passed_) record(closing, Status::kPassed, "");
}

Runner::PairKind Runner::kind_of(const DevicePair& pair) const {
  // Every case runs in both directions, so on one machine a pair is as good as its reverse.
  const bool reverse = !options_.connect && pair.peer < pair.own;
  const Device first = reverse ? pair.peer : pair.own;
  const Device second = reverse ? pair.own : pair.peer;
  return {first.is_cpu(), second.is_cpu(), first.is_cpu() || second.is_cpu() || first.index == second.index};
}

std::vector<std::string> Runner::cases_for(const DevicePair& pair) const {
  std::vector<std::string> names = conformance::case_names({.device = pair.own, .peer_device = pair.peer});
  // Eight GPUs at each end make 81 pairs. After the first of its kind, one only has to show that its link
  // works.
  const std::vector<std::string> wanted = options_.cases.empty() && covered_.contains(kind_of(pair))
                                              ? std::vector<std::string>{"route"}
                                              : options_.cases;
  const auto unwanted = [&](std::string_view name) {
    return !wanted.empty() && std::ranges::find(wanted, name) == wanted.end();
  };
  std::erase_if(names, unwanted);
  if (!names.empty() || !unwanted(kTrial)) names.emplace(names.begin(), kTrial);
  return names;
}

void Runner::run_path(const Pairing& pairing, const DevicePair& pair) {
  const Result trial = result_of(pairing, pair, kTrial);
  const std::vector<std::string> names = cases_for(pair);
  if (!pair.obstacle.empty()) return record(trial, Status::kSkipped, pair.obstacle);
  if (!pairing.fault.empty()) return record(trial, Status::kFailed, pairing.fault);
  if (names.empty()) return record(trial, Status::kSkipped, "no case of --case applies to these devices");

  std::string stuck_at;
  for (const std::string& name : names) {
    if (!stuck_at.empty()) {
      record(result_of(pairing, pair, name), Status::kSkipped, "not run, because " + stuck_at + " got stuck");
      continue;
    }
    const Verdict verdict = run_case(pairing, pair, name);
    if (!verdict.obstacle.empty()) return;
    // Each further case might cost another time-out.
    if (verdict.stuck) stuck_at = name;
  }
  covered_.insert(kind_of(pair));
}

Verdict Runner::run_case(const Pairing& pairing, const DevicePair& pair, const std::string& name) {
  Result result = result_of(pairing, pair, name);
  report_.show_progress(result);
  const Clock::time_point began = Clock::now();
  Verdict verdict = drive(pairing, pair, name);
  result.seconds = std::chrono::duration<double>(Clock::now() - began).count();
  if (verdict.passed) {
    last_passed_ = result;
    record(result, Status::kPassed, "");
  } else if (!verdict.obstacle.empty()) {
    record(result, Status::kSkipped, verdict.obstacle);
  } else {
    // Whatever the backend has left behind in them must not fail the next case.
    record(result, Status::kFailed, verdict.failure + stop_processes());
  }
  return verdict;
}

Verdict Runner::drive(const Pairing& pairing, const DevicePair& pair, const std::string& name) {
  std::string_view end = "driving";
  bool started = driver_.has_value();
  try {
    if (!started) {
      driver_.emplace(host_.config_for(pairing.transport, pairing.channels), settings_.timeout());
      end = "serving";
      url_ = pairing.in_one_process ? driver_->serve(host_.urls_for(pairing.transport))
                                    : peer_.start(pairing.transport, pairing.channels);
      end = "driving";
      started = true;
    }
    return driver_->drive(
        url_, name,
        {.seed = settings_.seed,
         .max_bytes = settings_.max_size,
         .deadline = name == "large_sizes" ? settings_.longest_timeout() : settings_.timeout(),
         .transport = pairing.transport,
         .channel = pairing.channels.front(),
         .device = pair.own,
         .peer_device = pair.peer});
  } catch (const Error& error) {
    return {.failure = headline(name, settings_.seed) + line_about(end, error.what()),
            .stuck = !started || error.kind() == ErrorKind::kTimedOut};
  }
}

std::string Runner::stop_processes() {
  const std::string here = driver_ ? driver_->stop() : "";
  driver_.reset();
  return line_about("driving", here) + line_about("serving", peer_.stop());
}

void Runner::record(Result result, Status status, const std::string& reason) {
  result.status = status;
  result.reason = reason;
  if (status == Status::kFailed) result.repeat = repeat_command(options_, settings_.seed, result);
  peer_.report_result(result);
  report_.add(std::move(result));
}

}  // namespace tensorway::tools
