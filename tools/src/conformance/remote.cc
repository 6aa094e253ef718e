// Each request is a JSON object in a message's metadata, and so is its answer.

#include "conformance/remote.h"

#include <fmt/core.h>

#include "conformance/json.h"
#include "tensorway/tensorway.h"

namespace tensorway::tools {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Wishes, seed, max_size, timeout_ms, transports, channels)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Backend, name, reach, links_with_gpus, configured, obstacle, fault)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Gpus, count, obstacle)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Survey, transports, channels, gpus)
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Result, transport, channel, device, peer_device, name, status, reason,
                                   repeat, seconds)

namespace {

using nlohmann::json;

/// The ends derive each case's messages for themselves, so they need the same cases.
constexpr std::string_view kGreeting = "tensorway conformance " TENSORWAY_VERSION;

/// The pipe stays on the transport that was dialled, and shares no backend's fate but that one's.
Config plain_config(Config config, const std::string& url) {
  if (const std::string scheme = Url::parse(url).scheme; !scheme.empty()) config.transports = {scheme};
  config.channels = {"basic"};
  return config;
}

/// Between two messages lie at most a case, and the start and end of the processes around it.
Clock::duration longest_silence(const Wishes& wishes) {
  return with_slack(wishes.longest_timeout()) + 3 * with_slack(wishes.timeout());
}

void tell_peer(Pipe& pipe, const json& message) {
  const std::string text = dump_leniently(message);
  pipe.send(std::as_bytes(std::span(text)));
}

/// No `Error`, since the run cannot go on after it.
json hear_peer(Pipe& pipe, Clock::duration patience) {
  const Future<Descriptor> next = pipe.next(patience);
  if (next.failure())
    throw std::runtime_error(std::string("the run was cut short: ") + next.failure()->what());
  const auto bytes = next.get().metadata();
  const auto* text = reinterpret_cast<const char*>(bytes.data());
  json message = json::parse(text, text + bytes.size(), nullptr, /*allow_exceptions=*/false);
  if (!message.is_object()) throw std::runtime_error(pipe.info().peer + " is not `tensorway conformance`");
  return message;
}

Wishes hear_wishes(Pipe& pipe, Clock::duration patience) {
  const json hello = hear_peer(pipe, patience);
  if (const std::string greeting = hello.value("greeting", ""); greeting != kGreeting) {
    throw InvalidArgument(fmt::format("the listening end runs \"{}\", but the connecting end \"{}\"",
                                      kGreeting, clipped(greeting)));
  }
  return hello.at("wishes");
}

json start_for_peer(Host& host, const json& request) {
  try {
    return {{"url", host.start(request.at("transport"), request.at("channels"))}};
  } catch (const Error& error) {
    return {{"problem", clipped(error.what())}};
  }
}

void serve_requests(Pipe& pipe, Host& host, Clock::duration patience, Report& report) {
  while (true) {
    const json request = hear_peer(pipe, patience);
    const std::string verb = request.at("do");
    if (verb == "finish") return tell_peer(pipe, json::object());
    if (verb == "survey") {
      tell_peer(pipe, host.survey());
    } else if (verb == "start") {
      tell_peer(pipe, start_for_peer(host, request));
    } else if (verb == "stop") {
      tell_peer(pipe, {{"problem", host.stop()}});
    } else {
      report.add(request.at("result"));
      report.show_progress(report.results().back());
    }
  }
}

}  // namespace

RemoteEnd::RemoteEnd(const Config& config, Wishes wishes, std::string url)
    : wishes_(std::move(wishes)),
      url_(std::move(url)),
      context_(builtin_registry(), plain_config(config, url_)),
      pipe_(context_.connect(url_)) {
  pipe_.connected().get();
  call({{"greeting", kGreeting}, {"wishes", wishes_}});
}

json RemoteEnd::call(const json& request) {
  tell_peer(pipe_, request);
  json answer = hear_peer(pipe_, 3 * with_slack(wishes_.timeout()));
  if (answer.contains("error"))
    throw std::runtime_error("the listening end gave up: " + answer["error"].get<std::string>());
  return answer;
}

Survey RemoteEnd::survey() { return call({{"do", "survey"}}); }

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

void RemoteEnd::inform(const Result& result) { tell_peer(pipe_, {{"do", "note"}, {"result", result}}); }

void RemoteEnd::finish() { call({{"do", "finish"}}); }

void serve_one_run(const Config& config, const std::string& url, Report& report) {
  Context context(builtin_registry(), plain_config(config, url));
  Listener listener = context.listen(url);
  fmt::print(stderr, "listening on {}\n", listener.url());
  Pipe pipe = listener.accept().get();
  listener.close();
  try {
    const Wishes wishes = hear_wishes(pipe, config.connect_timeout);
    report.begin(wishes.seed);
    Host host(config, wishes, listener.url());
    tell_peer(pipe, json::object());
    serve_requests(pipe, host, longest_silence(wishes), report);
  } catch (const std::exception& error) {
    tell_peer(pipe, {{"error", clipped(error.what())}});
    throw;
  }
}

}  // namespace tensorway::tools
