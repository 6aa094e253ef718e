#include "status.h"

#include <fmt/format.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "agent_core.h"
#include "tensorway/detail/user_key.h"
#include "tensorway/rpc/status.h"

namespace tensorway::rpc {
namespace detail {
namespace {

using Json = nlohmann::ordered_json;

/// Each of a worker's lists holds this many entries at most, so that a report takes milliseconds.
constexpr std::size_t kMaxListed = 1000;
/// How much longer than the group an outsider waits for the worker that asks on its behalf.
constexpr std::chrono::seconds kRelayAllowance{2};

/// Users' names need not be UTF-8.
std::string dump(const Json& json) { return json.dump(-1, ' ', true, Json::error_handler_t::replace); }

double in_seconds(Clock::duration age) {
  return seconds_of(std::chrono::round<std::chrono::milliseconds>(age));
}

/// Sorts the first `kMaxListed` entries by `key`, and drops the rest.
template <typename Entry, typename Key>
void keep_first(std::vector<Entry>& entries, Key key) {
  const std::size_t count = std::min(entries.size(), kMaxListed);
  std::ranges::partial_sort(entries, entries.begin() + static_cast<std::ptrdiff_t>(count), {}, key);
  entries.resize(count);
}

void add_incoming_calls(Json& report, AgentCore& agent) {
  std::vector<const IncomingRequest*> requests;
  for (const std::shared_ptr<Link>& link : agent.membership().links_with_requests()) {
    for (const auto& [id, weak] : link->dispatcher().requests()) {
      RequestPtr request = weak.lock();
      if (request && (request->started || !request->abandoned)) requests.push_back(request.get());
      agent.engine().dispose(std::move(request));
    }
  }
  const auto running =
      static_cast<std::size_t>(std::ranges::count(requests, true, &IncomingRequest::started));
  report["running"] = running;
  report["waiting"] = requests.size() - running;
  keep_first(requests, [](const auto* request) { return std::pair(!request->started, request->arrived_at); });
  Json& calls = report["calls"] = Json::array();
  const Clock::time_point now = Clock::now();
  for (const IncomingRequest* request : requests) {
    calls.push_back({{"function", function_of(*request)},
                     {"caller", request->link->peer().name},
                     {"state", request->started ? "running" : "waiting"},
                     {"age_s", in_seconds(now - request->arrived_at)},
                     {"waits_for", agent.waits().describe(*request)}});
  }
}

void add_outgoing_calls(Json& report, AgentCore& agent) {
  std::vector<std::pair<const Link*, const Link::Call*>> open;
  for (const std::shared_ptr<Link>& link : agent.membership().links()) {
    for (const auto& [id, call] : link->calls()) {
      if (!is_control(call.type)) open.emplace_back(link.get(), &call);
    }
  }
  keep_first(open, [](const auto& entry) { return entry.second->began; });
  Json& calls = report["outgoing"] = Json::array();
  const Clock::time_point now = Clock::now();
  for (const auto& [link, call] : open)
    calls.push_back({{"function", call->name()},
                     {"callee", link->peer().name},
                     {"age_s", in_seconds(now - call->began)}});
}

Json traffic_with(const PeerMetrics& peer) {
  Json channels = Json::array();
  for (const auto& [name, channel] : peer.channels) {
    if (channel.messages_sent + channel.messages_received > 0) channels.push_back(name);
  }
  return {{"name", peer.peer},
          {"transport", peer.transport},
          {"channels", channels},
          {"send_queue", peer.send_queue_depth},
          {"receive_queue", peer.receive_queue_depth},
          {"messages_sent", peer.messages_sent},
          {"messages_received", peer.messages_received},
          {"bytes_sent", peer.bytes_sent},
          {"bytes_received", peer.bytes_received}};
}

std::string own_status(AgentCore& agent) {
  Json report{{"pid", getpid()}, {"peers", Json::array()}, {"actors", Json::array()}};
  for (const PeerMetrics& peer : agent.context()->metrics()) {
    if (agent.worker_table().find(peer.peer) != nullptr) report["peers"].push_back(traffic_with(peer));
  }
  {
    const Engine::Lock lock(agent.engine());
    for (const auto& [name, actor] : agent.actor_names().table()) {
      if (report["actors"].size() < kMaxListed) report["actors"].push_back(name);
    }
    const Barrier::State& barrier = agent.barrier();
    report["barrier"] = barrier.in_use.pending() ? Json(barrier.joining ? "shutdown" : "sync_rpc") : Json();
    add_incoming_calls(report, agent);
    add_outgoing_calls(report, agent);
  }
  return dump(report);
}

Json worker_entry(const WorkerInfo& worker, const Future<Message>& answer, Clock::duration timeout) {
  Json entry{{"name", worker.name}, {"rank", worker.id}, {"url", worker.url}, {"state", "alive"}};
  if (const Failure& failure = answer.failure()) {
    const bool silent = failure->kind() == ErrorKind::kTimedOut;
    entry["state"] = silent ? "silent" : "lost";
    entry["error"] =
        silent ? fmt::format("it did not answer within {:g} s", seconds_of(timeout)) : failure->what();
  } else {
    entry.update(Json::parse(answer.get().payload));
  }
  return entry;
}

std::string ask_group(AgentCore& agent, Clock::duration timeout, InterruptCheck check) {
  WorkerTable& group = agent.worker_table();
  std::vector<std::pair<const WorkerInfo*, Future<Message>>> answers;
  {
    const Engine::Lock lock(agent.engine());
    if (agent.closed()) agent.closed_error().raise();
    for (Peer& peer : group.peers()) {
      const bool gone = group.open() && !peer.present && &peer != &group.self();
      if (gone && peer.left) continue;
      answers.emplace_back(&peer.info,
                           gone ? Promise<Message>::failed(agent.engine(), PeerLost(peer.loss_reason))
                                : agent.call_control(peer, {.type = kStatus}, {}, timeout));
    }
  }
  std::ranges::sort(answers, {}, [](const auto& answer) { return answer.first->id; });
  Json workers = Json::array();
  for (const auto& [worker, answer] : answers) {
    answer.wait(check);
    workers.push_back(worker_entry(*worker, answer, timeout));
  }
  return dump({{"workers", std::move(workers)}});
}

}  // namespace

void serve_status(std::shared_ptr<Link> link, const Header& header, Bytes metadata) {
  Timeout group_timeout;
  if (header.type == kGroupStatus)
    group_timeout = std::chrono::milliseconds(WireReader(metadata).get<std::uint32_t>());
  Engine& engine = link->engine();
  engine.post(Engine::Queue::kBlocking, [link = std::move(link), header, group_timeout] {
    std::string report;
    const Failure failure = attempt(ErrorKind::kRemote, [&] {
      report = group_timeout ? ask_group(link->agent(), *group_timeout, nullptr) : own_status(link->agent());
    });
    const Engine::Lock lock(link->engine());
    failure ? link->fail_request(header, *failure)
            : link->acknowledge(header.id, std::as_bytes(std::span(report)));
  });
}

}  // namespace detail

std::string group_status(const Agent& agent, Clock::duration timeout, InterruptCheck check) {
  return detail::ask_group(detail::AgentCore::of(agent), timeout, check);
}

std::string group_status(std::string_view url, Registry registry, Config config, Clock::duration timeout) {
  if (config.secret.empty()) config.secret = tensorway::detail::status_secret();
  const Clock::duration patience = timeout + detail::kRelayAllowance;
  const auto await = [&]<typename T>(const Future<T>& future) {
    if (future.wait_for(patience)) return future.take();
    throw TimedOut(
        fmt::format("the worker at {} did not answer within {:g} s; it may be frozen, so ask another", url,
                    detail::seconds_of(patience)));
  };
  Context context(std::move(registry), std::move(config));
  Pipe pipe = context.connect(url);
  await(pipe.connected());

  WireWriter request;
  request.put(detail::Header{.id = 1, .type = detail::kGroupStatus});
  request.put(static_cast<std::uint32_t>(std::chrono::ceil<std::chrono::milliseconds>(timeout).count()));
  const std::array<Buffer, 1> no_payload{};
  pipe.send(request.bytes(), no_payload);

  Descriptor descriptor = await(pipe.next());
  if (descriptor.metadata().size() < sizeof(detail::Header) || descriptor.buffers().size() != 1)
    throw InvalidArgument(fmt::format("{} is not the URL of an RPC worker", url));
  const auto header = WireReader(descriptor.metadata()).get<detail::Header>();
  const std::array payload{context.allocate(descriptor.buffers()[0].size)};
  await(pipe.receive(std::move(descriptor), payload).result);
  std::string text(chars_of(payload[0].bytes()));
  if (header.type != detail::kControlResponse) throw RemoteError(detail::printable(text));
  return text;
}

}  // namespace tensorway::rpc
