#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "protocol.h"
#include "tensorway/rpc/status.h"

namespace tensorway::rpc {
namespace {

/// The JSON has the rest.
constexpr std::size_t kMaxLinesPerList = 30;

std::string shown(const nlohmann::json& text) { return detail::printable(text.get<std::string>()); }

std::string shown_list(const nlohmann::json& texts, std::string_view separator) {
  std::string joined;
  for (const nlohmann::json& text : texts) joined.append(joined.empty() ? "" : separator).append(shown(text));
  return joined;
}

std::string shown_bytes(const nlohmann::json& count) {
  auto size = count.get<double>();
  for (const char* unit : {"B", "KiB", "MiB", "GiB"}) {
    if (size < 1000) return fmt::format("{:.3g} {}", size, unit);
    size /= 1024;
  }
  return fmt::format("{:.3g} TiB", size);
}

std::string incoming_line(const nlohmann::json& call) {
  const nlohmann::json& reasons = call.at("waits_for");
  return fmt::format("{:<8}{:8.1f} s  {} from \"{}\"{}{}", shown(call.at("state")),
                     call.at("age_s").get<double>(), shown(call.at("function")), shown(call.at("caller")),
                     reasons.empty() ? "" : ", waits for ", shown_list(reasons, " and "));
}

std::string outgoing_line(const nlohmann::json& call) {
  return fmt::format("{:<8}{:8.1f} s  {} on \"{}\"", "calling", call.at("age_s").get<double>(),
                     shown(call.at("function")), shown(call.at("callee")));
}

std::string peer_line(const nlohmann::json& peer) {
  const std::string transport = shown(peer.at("transport"));
  const nlohmann::json& channels = peer.at("channels");
  return fmt::format("peer \"{}\" {}{}{}: sent {}, received {}; messages queued: {} out, {} in",
                     shown(peer.at("name")), transport.empty() ? "not connected" : "over " + transport,
                     channels.empty() ? "" : " with ", shown_list(channels, ", "),
                     shown_bytes(peer.at("bytes_sent")), shown_bytes(peer.at("bytes_received")),
                     peer.at("send_queue").get<std::size_t>(), peer.at("receive_queue").get<std::size_t>());
}

void add_lines(std::string& text, const nlohmann::json& entries, std::string (*line)(const nlohmann::json&)) {
  for (std::size_t index = 0; index < std::min(entries.size(), kMaxLinesPerList); ++index)
    text += fmt::format("  {}\n", line(entries.at(index)));
  if (entries.size() > kMaxLinesPerList) text += "  ... and more, which the JSON lists\n";
}

}  // namespace

std::string format_status(std::string_view json) {
  const nlohmann::json status = nlohmann::json::parse(json);
  std::string text;
  for (const nlohmann::json& worker : status.at("workers")) {
    text +=
        fmt::format("{} (rank {}) at {} is {}", shown(worker.at("name")), worker.at("rank").get<WorkerId>(),
                    shown(worker.at("url")), shown(worker.at("state")));
    if (worker.contains("error")) {
      text += fmt::format(": {}\n", shown(worker.at("error")));
      continue;
    }
    text += fmt::format(": process {}, {} running, {} waiting\n", worker.at("pid").get<int>(),
                        worker.at("running").get<std::size_t>(), worker.at("waiting").get<std::size_t>());
    if (const nlohmann::json& barrier = worker.at("barrier"); !barrier.is_null())
      text += fmt::format("  has reached {}\n", shown(barrier));
    add_lines(text, worker.at("calls"), incoming_line);
    add_lines(text, worker.at("outgoing"), outgoing_line);
    add_lines(text, worker.at("actors"),
              [](const nlohmann::json& name) { return "actor \"" + shown(name) + '"'; });
    add_lines(text, worker.at("peers"), peer_line);
  }
  return text;
}

}  // namespace tensorway::rpc
