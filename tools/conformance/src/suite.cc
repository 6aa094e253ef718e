#include "tensorway/conformance/suite.h"

#include <algorithm>
#include <iomanip>
#include <sstream>

#include "cases.h"
#include "tensorway/backend/transport.h"
#include "tensorway/backend/wire.h"

namespace tensorway::conformance {
namespace {

/// How long a pipe may stay silent before the server turns to the next one.
constexpr std::chrono::seconds kRequestTimeout{10};

std::vector<Case> cases_for(const Options& options) {
  const Needs unmet =
      options.device.is_cpu() && options.peer_device.is_cpu() ? Needs::kADevice : Needs::kOnlyCpus;
  std::vector<Case> cases;
  for (const auto& group :
       {content_cases(), order_cases(), lifetime_cases(), flow_cases(), one_sided_cases(), stream_cases()}) {
    std::ranges::copy_if(group, std::back_inserter(cases),
                         [&](const Case& each) { return each.needs != unmet; });
  }
  return cases;
}

Case find_case(std::string_view name, const Options& options) {
  if (name == kTrial) return trial_case();
  std::string known;
  for (const Case& candidate : cases_for(options)) {
    if (candidate.name == name) return candidate;
    known += (known.empty() ? "" : ", ") + std::string(candidate.name);
  }
  throw InvalidArgument("unknown conformance case \"" + std::string(name) + "\"; the cases are " + known);
}

struct Request {
  std::string name;
  Options options;
};

std::string encode(std::string_view name, const Options& options) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  text << name << ' ' << options.seed << ' ' << options.max_bytes << ' ' << options.deadline.count() << ' '
       << std::quoted(options.transport) << ' ' << std::quoted(options.channel);
  for (const Device device : {options.device, options.peer_device})
    text << ' ' << static_cast<int>(device.type) << ' ' << int{device.index};
  return text.str();
}

std::optional<Request> decode(std::span<const std::byte> bytes) {
  std::istringstream text(std::string(chars_of(bytes)));
  text.imbue(std::locale::classic());
  Request request;
  Options& options = request.options;
  std::uint32_t milliseconds = 0;
  text >> request.name >> options.seed >> options.max_bytes >> milliseconds >>
      std::quoted(options.transport) >> std::quoted(options.channel);
  for (Device* device : {&options.device, &options.peer_device}) {
    int type = 0;
    int index = 0;
    text >> type >> index;
    *device = {static_cast<DeviceType>(type), static_cast<std::uint8_t>(index)};
  }
  if (!text) return std::nullopt;
  options.deadline = std::chrono::milliseconds(milliseconds);
  return request;
}

CaseResult run_case(Side& side, std::string_view name, bool drives) {
  CaseResult result;
  std::string role;
  try {
    const Case chosen = find_case(name, side.options());
    const bool one_turn = chosen.adjust != nullptr || chosen.sender == chosen.receiver;
    for (const bool sends : {drives, !drives}) {
      role = sends ? "as sender, " : "as receiver, ";
      side.reconnect();
      (sends ? chosen.sender : chosen.receiver)(side);
      side.barrier();
      if (one_turn) break;
    }
  } catch (const CaseEnded& end) {
    result = {end.status, (end.status == CaseStatus::kUnusable ? "" : role) + end.what()};
  } catch (const std::exception& error) {
    result = {CaseStatus::kFailed, role + error.what()};
  }
  const std::string channel_violation = side.channel_violation();
  return channel_violation.empty() ? result : CaseResult{CaseStatus::kFailed, channel_violation};
}

/// Only a transport that stays within a host may refuse without being at fault.
CaseResult try_connecting(const Pipe& pipe, const Registry& registry, const Options& options) {
  const Future<void> connected = pipe.connected();
  if (!connected.wait_for(options.deadline))
    return {CaseStatus::kStuck, "connecting never completed: it was still pending at the deadline"};
  const Failure& failure = connected.failure();
  if (!failure) return {};
  const bool skipped = failure->kind() == ErrorKind::kInvalidArgument && !options.transport.empty() &&
                       registry.transport(options.transport).reach() != Reach::kNetwork;
  if (!skipped) return {CaseStatus::kStuck, failure->what()};
  // The error lists each transport's obstacle, amid an address and advice that are about a job's settings.
  const std::string text = failure->what();
  const std::size_t from = text.find("; " + options.transport);
  if (from == std::string::npos) return {CaseStatus::kUnusable, text};
  return {CaseStatus::kUnusable, "transport " + text.substr(from + 2, text.rfind("; change ") - from - 2)};
}

Verdict make_verdict(std::string_view name, const Options& options, const CaseResult& here,
                     const CaseResult& there) {
  if (here.status == CaseStatus::kPassed && there.status == CaseStatus::kPassed) return {.passed = true};
  for (const CaseResult* result : {&here, &there}) {
    if (result->status == CaseStatus::kUnusable) return {.obstacle = result->text};
  }
  std::string failure = std::string(name) + " failed with seed " + std::to_string(options.seed);
  if (here.status != CaseStatus::kPassed) failure += "\n  driving end: " + here.text;
  if (there.status != CaseStatus::kPassed) failure += "\n  serving end: " + there.text;
  return {.failure = failure,
          .stuck = here.status == CaseStatus::kStuck || there.status == CaseStatus::kStuck};
}

}  // namespace

std::vector<std::string> case_names(const Options& options) {
  std::vector<std::string> names;
  for (const Case& each : cases_for(options)) names.emplace_back(each.name);
  return names;
}

Verdict drive(Context& context, const Registry& registry, std::string_view url, std::string_view name,
              const Options& options) {
  std::optional<Context> adjusted;
  if (const auto adjust = find_case(name, options).adjust) {
    Config config = context.config();
    adjust(config);
    adjusted.emplace(registry, config);
  }
  Context& dialler = adjusted ? *adjusted : context;

  Pipe control = context.connect(url);
  if (name == kTrial) {
    const CaseResult found = try_connecting(control, registry, options);
    if (found.status != CaseStatus::kPassed) return make_verdict(name, options, found, {});
  }
  const std::string request = encode(name, options);
  control.send(std::as_bytes(std::span(request)));
  Side side(
      std::move(control), [&](Side&) { return dialler.connect(url); }, dialler, registry, options, true);
  const CaseResult here = run_case(side, name, true);
  return make_verdict(name, options, here, side.exchange_results(here));
}

void serve(Context& context, Listener& listener, const Registry& registry) {
  const auto accept = [&](Side& side) { return side.value(listener.accept(side.time_left()), "accepting"); };
  while (true) {
    const Future<Pipe> accepted = listener.accept();
    if (accepted.failure()) return;
    Pipe control = std::move(accepted.get());

    const Future<Descriptor> first = control.next(kRequestTimeout);
    const auto request = first.failure() ? std::nullopt : decode(first.get().metadata());
    if (!request) continue;
    Side side(std::move(control), accept, context, registry, request->options, false);
    side.exchange_results(run_case(side, request->name, false));
  }
}

}  // namespace tensorway::conformance
