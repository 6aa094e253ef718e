// Both ends of the requests to a worker. Each is a JSON object, and so is its answer.

#include "conformance/worker.h"

#include <algorithm>
#include <thread>

#include "commands.h"
#include "conformance/json.h"
#include "conformance/worker_process.h"
#include "settings.h"
#include "tensorway/backend/channel.h"

namespace tensorway {

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Device, type, index)

namespace conformance {
NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Verdict, passed, failure, stuck, obstacle)
}  // namespace conformance

namespace tools {
namespace {

using nlohmann::json;

json ask_worker(WorkerProcess& process, const json& request, Clock::duration timeout) {
  json answer = json::parse(process.ask(dump_leniently(request), with_slack(timeout)));
  if (answer.contains("error")) throw RemoteError(answer["error"].get<std::string>());
  return answer;
}

/// The file itself may be one that can be read only once. Secret and paths need not be UTF-8, as JSON must.
json config_to_json(const Config& config) {
  const auto bytes = [](const std::string& text) { return std::vector<char>(text.begin(), text.end()); };
  json plugins = json::array();
  for (const std::string& file : config.plugins) plugins.push_back(bytes(file));
  json settings = json::parse(config.to_json());
  settings.erase("plugins");
  return {{"settings", settings}, {"secret", bytes(config.secret)}, {"plugins", plugins}};
}

Config config_from_json(const json& sent) {
  const auto text = [](const std::vector<char>& bytes) { return std::string(bytes.begin(), bytes.end()); };
  Config config = Config::defaults();
  for (const auto& setting : sent.at("settings").items()) {
    const json& value = setting.value();
    std::string spelled = value.is_string() ? value.get<std::string>() : value.dump();
    if (value.is_array()) std::erase_if(spelled, [](char c) { return c == '[' || c == '"' || c == ']'; });
    config.set(setting.key(), spelled);
  }
  config.secret = text(sent.at("secret"));
  for (const json& file : sent.at("plugins")) config.plugins.push_back(text(file));
  return config;
}

/// The child's side. Its main thread answers the requests, and another one serves.
class RequestHandler {
 public:
  ~RequestHandler() {
    if (serving_) serving_->close();
  }

  json handle(const json& request) {
    const std::string verb = request.at("do");
    if (verb == "configure") return configure(request.at("config"));
    if (verb == "diagnose") return diagnose(request.at("kind"), request.at("name"));
    if (verb == "find_gpus") return find_gpus();
    if (verb == "serve") return serve(request.at("urls"));
    return drive(request);
  }

 private:
  json configure(const json& sent) {
    config_ = config_from_json(sent);
    registry_ = all_backends(config_);
    // The suite looks backends up too, so they are in the registry already.
    config_.plugins.clear();
    return json::object();
  }

  [[nodiscard]] json diagnose(BackendKind kind, const std::string& name) const {
    const Failure failure = kind == BackendKind::kTransport ? registry_.transport(name).diagnose(config_)
                                                            : registry_.channel(name).diagnose(config_);
    if (!failure) return {{"obstacle", ""}};
    return {{"obstacle", *failure->what() == '\0' ? "it gives no reason" : clipped(failure->what())}};
  }

  [[nodiscard]] json find_gpus() const {
    std::size_t count = 0;
    const Failure failure = attempt(ErrorKind::kInvalidArgument,
                                    [&] { count = registry_.driver(DeviceType::kCuda).device_count(); });
    return {{"count", count}, {"obstacle", failure ? clipped(failure->what()) : "the driver finds none"}};
  }

  json serve(const std::vector<std::string>& urls) {
    serving_.emplace(registry_, config_);
    Failure first_failure;
    for (const std::string& url : urls) {
      const Failure failure =
          attempt(ErrorKind::kInvalidArgument, [&] { listener_ = serving_->listen(url); });
      if (!failure) break;
      if (!first_failure) first_failure = failure;
    }
    if (!listener_) first_failure->raise();
    server_ = std::jthread([this] { conformance::serve(*serving_, *listener_, registry_); });
    return {{"url", listener_->url()}};
  }

  json drive(const json& request) {
    if (!driving_) driving_.emplace(registry_, config_);
    const conformance::Options options{
        .seed = request.at("seed"),
        .max_bytes = request.at("max_bytes"),
        .deadline = std::chrono::milliseconds(request.at("deadline_ms").get<std::int64_t>()),
        .transport = request.at("transport"),
        .channel = request.at("channel"),
        .device = request.at("device"),
        .peer_device = request.at("peer_device")};
    conformance::Verdict verdict =
        conformance::drive(*driving_, registry_, request.at("url").get<std::string>(),
                           request.at("name").get<std::string>(), options);
    verdict.failure = clipped(verdict.failure);
    verdict.obstacle = clipped(verdict.obstacle);
    return verdict;
  }

  Config config_ = Config::defaults();
  Registry registry_;
  std::optional<Context> driving_;
  std::optional<Context> serving_;
  std::optional<Listener> listener_;
  std::jthread server_;
};

}  // namespace

Clock::duration with_slack(Clock::duration timeout) {
  return timeout + std::clamp<Clock::duration>(2 * timeout, std::chrono::seconds(3), std::chrono::seconds(8));
}

Worker::Worker(const Config& config, Clock::duration timeout)
    : timeout_(timeout), process_(std::make_unique<WorkerProcess>()) {
  ask_worker(*process_, {{"do", "configure"}, {"config", config_to_json(config)}}, timeout_);
}

Worker::~Worker() = default;

std::string Worker::diagnose(BackendKind kind, const std::string& name) {
  return ask_worker(*process_, {{"do", "diagnose"}, {"kind", kind}, {"name", name}}, timeout_).at("obstacle");
}

Gpus Worker::find_gpus() {
  const json answer = ask_worker(*process_, {{"do", "find_gpus"}}, timeout_);
  return {answer.at("count"), answer.at("obstacle")};
}

std::string Worker::serve(const std::vector<std::string>& urls) {
  return ask_worker(*process_, {{"do", "serve"}, {"urls", urls}}, timeout_).at("url");
}

conformance::Verdict Worker::drive(const std::string& url, const std::string& name,
                                   const conformance::Options& options) {
  const json request{{"do", "drive"},
                     {"url", url},
                     {"name", name},
                     {"seed", options.seed},
                     {"max_bytes", options.max_bytes},
                     {"deadline_ms", options.deadline.count()},
                     {"transport", options.transport},
                     {"channel", options.channel},
                     {"device", options.device},
                     {"peer_device", options.peer_device}};
  return ask_worker(*process_, request, options.deadline);
}

std::string Worker::stop() { return process_->stop(with_slack(timeout_)); }

void work_for_conformance() {
  become_worker();
  RequestHandler handler;
  while (const std::optional<std::string> request = next_request()) {
    json answer;
    if (const Failure failure =
            attempt(ErrorKind::kInvalidArgument, [&] { answer = handler.handle(json::parse(*request)); }))
      answer = {{"error", clipped(failure->what())}};
    answer_request(dump_leniently(answer));
  }
}

}  // namespace tools
}  // namespace tensorway
