// Each request is a JSON object in a message's metadata, and so is its answer.

#include "conformance/remote.h"

#include <fmt/core.h>

#include "conformance/json.h"
#include "tensorway/tensorway.h"

namespace tensorway::tools {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(RunSettings, salt, seed, max_size, timeout_ms, transports, channels)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Backend, name, reach, links_with_gpus, configured, obstacle, fault)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Gpus, count, obstacle)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Capabilities, transports, channels, gpus)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Result, transport, channel, device, peer_device, name, status, reason,
                                   repeat, seconds)

namespace {

using nlohmann::json;

/// The ends derive each case's messages for themselves, so they need the same cases.
constexpr std::string_view kGreeting = "tensorway conformance " TENSORWAY_VERSION;

/// For the pipe between the two commands. It uses only the transport that was dialled, so that a fault in
/// another backend cannot break it.
Config control_config(Config config, const std::string& url) {
  const std::string scheme = Url::parse(url).scheme;
  if (!scheme.empty()) config.transports = {scheme == "tcp" && encrypts_tcp_urls(config) ? "tls" : scheme};
  config.channels = {"basic"};
  return config;
}

/// Between two messages lie at most a case, and the start and end of the processes around it.
Clock::duration max_message_gap(const RunSettings& settings) {
  return with_slack(settings.longest_timeout()) + 3 * with_slack(settings.timeout());
}

void send_json(Pipe& pipe, const json& message) {
  const std::string text = dump_leniently(message);
  pipe.send(std::as_bytes(std::span(text)));
}

/// Throws `std::runtime_error`, which ends the run, and not an `Error`, which would fail one case.
json receive_json(Pipe& pipe, Clock::duration timeout) {
  const Future<Descriptor> next = pipe.next(timeout);
  if (next.failure())
    throw std::runtime_error(std::string("the run was cut short: ") + next.failure()->what());
  const auto bytes = next.get().metadata();
  const auto* text = reinterpret_cast<const char*>(bytes.data());
  json message = json::parse(text, text + bytes.size(), nullptr, /*allow_exceptions=*/false);
  if (!message.is_object()) throw std::runtime_error(pipe.info().peer + " is not `tensorway conformance`");
  return message;
}

RunSettings receive_settings(Pipe& pipe, Clock::duration timeout) {
  const json hello = receive_json(pipe, timeout);
  if (const std::string greeting = hello.value("greeting", ""); greeting != kGreeting) {
    throw InvalidArgument(fmt::format("the listening end runs \"{}\", but the connecting end \"{}\"",
                                      kGreeting, clipped(greeting)));
  }
  return hello.at("settings");
}

json start_for_peer(LocalEnd& host, const json& request) {
  try {
    return {{"url", host.start(request.at("transport"), request.at("channels"))}};
  } catch (const Error& error) {
    return {{"problem", clipped(error.what())}};
  }
}

void serve_requests(Pipe& pipe, LocalEnd& host, Clock::duration timeout, Report& report) {
  while (true) {
    const json request = receive_json(pipe, timeout);
    const std::string verb = request.at("do");
    if (verb == "finish") return send_json(pipe, json::object());
    if (verb == "capabilities") {
      send_json(pipe, host.capabilities());
    } else if (verb == "start") {
      send_json(pipe, start_for_peer(host, request));
    } else if (verb == "stop") {
      send_json(pipe, {{"problem", host.stop()}});
    } else {
      report.add(request.at("result"));
      report.show_progress(report.results().back());
    }
  }
}

}  // namespace

RemoteEnd::RemoteEnd(const Config& config, RunSettings settings, std::string url)
    : settings_(std::move(settings)),
      url_(std::move(url)),
      context_(builtin_registry(), control_config(config, url_)),
      pipe_(context_.connect(url_)) {
  pipe_.connected().get();
  call({{"greeting", kGreeting}, {"settings", settings_}});
}

json RemoteEnd::call(const json& request) {
  send_json(pipe_, request);
  json answer = receive_json(pipe_, 3 * with_slack(settings_.timeout()));
  if (answer.contains("error"))
    throw std::runtime_error("the listening end gave up: " + answer["error"].get<std::string>());
  return answer;
}

Capabilities RemoteEnd::capabilities() { return call({{"do", "capabilities"}}); }

std::string RemoteEnd::start(const std::string& transport, const std::vector<std::string>& channels) {
  const json answer = call({{"do", "start"}, {"transport", transport}, {"channels", channels}});
  if (answer.contains("problem")) throw RemoteError(answer["problem"].get<std::string>());
  const Url url = Url::parse(answer.at("url").get<std::string>());
  const Url dialled = Url::parse(url_);
  if (url.host.empty() || dialled.host.empty()) return url.text();
  // The peer may listen on all its addresses, and only this end knows which one leads there.
  return Url::of(url.scheme, dialled.host, url.port).text();
}

std::string RemoteEnd::stop() { return call({{"do", "stop"}}).at("problem"); }

void RemoteEnd::report_result(const Result& result) {
  send_json(pipe_, {{"do", "note"}, {"result", result}});
}

void RemoteEnd::finish() { call({{"do", "finish"}}); }

void serve_one_run(const Config& config, const std::string& url, Report& report) {
  Context context(builtin_registry(), control_config(config, url));
  Listener listener = context.listen(url);
  fmt::print(stderr, "listening on {}\n", listener.url());
  Pipe pipe = listener.accept().get();
  listener.close();
  try {
    const RunSettings settings = receive_settings(pipe, config.connect_timeout);
    report.begin(settings.seed);
    LocalEnd host(config, settings, listener.url());
    send_json(pipe, json::object());
    serve_requests(pipe, host, max_message_gap(settings), report);
  } catch (const std::exception& error) {
    send_json(pipe, {{"error", clipped(error.what())}});
    throw;
  }
}

}  // namespace tensorway::tools
