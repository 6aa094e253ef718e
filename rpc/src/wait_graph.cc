#include "wait_graph.h"

#include <fmt/format.h>

#include "agent_core.h"
#include "item_queue.h"
#include "tensorway/rpc/detail/resumable_call.h"

namespace tensorway::rpc::detail {
namespace {

using How = Waiting::How;

/// A wait sends a probe at each of its first ticks, and then at every `kTicksPerLateProbe`th.
constexpr std::chrono::milliseconds kProbeTick{100};
constexpr std::uint64_t kTicksPerLateProbe = 10;
/// A probe ends after so many calls, and its chain names only those that fit into so many bytes.
constexpr std::uint32_t kMaxProbeHops = 1024;
constexpr std::size_t kMaxChainBytes = 4096;

bool waits_for_reader(const Wait& wait) { return !wait.value && wait.call == 0; }

bool is_over(const Wait& wait) { return wait.room.valid() && wait.room.done(); }

/// Whether the wait stops a thread, or a generator that keeps its actor's turn while it waits for its reader.
bool is_blocking(const Wait& wait) {
  return wait.how == How::kBlocking || wait.how == How::kForRoom ||
         (waits_for_reader(wait) && wait.request->is_method() && !wait.request->on_event_loop);
}

std::string call_title(std::string_view function, std::string_view worker) {
  return fmt::format("{} on \"{}\"", printable(function), worker);
}

std::string call_title(const IncomingRequest& request) {
  return call_title(function_of(request), request.link->agent().context()->name());
}

}  // namespace

struct WaitGraph::Probe {
  /// What travels ahead of the chain.
  struct Fields {
    /// The wait that sent it, and how many ticks that had lasted.
    std::uint64_t origin = 0;
    std::uint64_t round = 0;
    WorkerId worker = 0;
    std::uint32_t hops = 0;
  };

  void extend(std::string_view link, std::string_view title) {
    if (chain.size() < kMaxChainBytes) chain.append(link).append(title);
    if (chain.size() >= kMaxChainBytes && !chain.ends_with("...")) chain += ", ...";
  }

  Fields fields;
  std::string chain;
};

std::string function_of(const IncomingRequest& request) {
  const std::string_view name = text_of(request.function);
  if (name.empty()) return to_string(request.header.type);
  const bool has_class = request.is_method() && !request.actor->label.empty();
  return has_class ? fmt::format("{}.{}", text_of(request.actor->label), name) : std::string(name);
}

Waiter Waiter::current(const AgentCore& agent) {
  if (const RequestPtr& request = CallScope::current(agent)) return {.request = request};
  return agent.engine().on_own_thread() ? Waiter() : Waiter{.thread = std::this_thread::get_id()};
}

Waiting::Waiting(const Agent& agent, MessageId call, How how, Future<void> room) {
  AgentCore& core = AgentCore::of(agent);
  const RequestPtr& request = CallScope::current(core);
  const bool may_hold_up_a_stream = (how == How::kBlocking || how == How::kForRoom) &&
                                    core.waits().open_streams.load(std::memory_order_relaxed) > 0;
  if (call == 0 || (!request && !may_hold_up_a_stream)) return;
  const Engine::Lock lock(core.engine());
  agent_ = core.shared_from_this();
  wait_ = make_pooled<Wait>(Wait{.request = request, .how = how, .call = call, .room = std::move(room)});
  core.waits().add(*wait_);
}

Waiting::Waiting(const Reference& value, How how) {
  const ReferenceHandle& handle = ReferenceManager::handle_of(value);
  const RequestPtr& request = CallScope::current(handle.core);
  if (!request && how != How::kBlocking) return;
  const Engine::Lock lock(handle.core.engine());
  agent_ = handle.core.shared_from_this();
  wait_ = make_pooled<Wait>(Wait{.request = request, .how = how, .value = handle.record});
  agent_->waits().add(*wait_);
}

Waiting::~Waiting() {
  if (!wait_ || agent_->engine().inherited()) return;
  const Engine::Lock lock(agent_->engine());
  agent_->waits().remove(*wait_);
}

void WaitGraph::add(Wait& wait) {
  const std::chrono::nanoseconds now = std::chrono::system_clock::now().time_since_epoch();
  wait.id = last_id_ = std::max<std::uint64_t>(last_id_ + 1, now.count());
  // This wait's probe must be the one that closes a cycle. Otherwise a queued call that nobody waits for yet
  // would fail.
  if (wait.how == How::kForRoom) wait.id |= std::uint64_t{1} << 63;
  wait.thread = std::this_thread::get_id();
  if (wait.request) wait.place_in_request = wait.request->waits.insert(wait.request->waits.end(), &wait);
  if (!is_blocking(wait)) return;
  wait.place_in_graph = blocking_.insert(blocking_.end(), &wait);
  if (blocks_a_turn(wait)) start_ticking();
}

void WaitGraph::remove(Wait& wait) {
  if (wait.request) wait.request->waits.erase(wait.place_in_request);
  if (is_blocking(wait)) blocking_.erase(wait.place_in_graph);
}

void WaitGraph::close() { agent_.engine().cancel_timer(timer_); }

void WaitGraph::start_ticking() {
  if (timer_.serial != 0 || agent_.closed()) return;
  timer_ = agent_.engine().start_timer(kProbeTick, [this] { on_tick(); });
}

bool WaitGraph::blocks_a_turn(const Wait& wait) const {
  const IncomingRequest* request = wait.request.get();
  return request != nullptr && ((request->actor && request->actor->is_held_by(*request)) ||
                                agent_.event_loop().is_held_by(*request));
}

bool WaitGraph::blocks_others(const Wait& wait) const {
  const IncomingRequest& request = *wait.request;
  const auto others_need = [&](const Turn& turn) {
    return turn.is_held_by(request) && turn.calls > (request.finished ? 0U : 1U);
  };
  return (request.actor && others_need(*request.actor)) || others_need(agent_.event_loop());
}

// Sending a probe or failing a call can end waits for readers. The dispatcher keeps those alive until the
// lock is released, so the loops below go over copies of the lists.

void WaitGraph::on_tick() {
  timer_ = {};
  for (Wait* wait : List<Wait*>(blocking_)) {
    if (!blocks_a_turn(*wait)) continue;
    start_ticking();
    const std::uint64_t ticks = ++wait->ticks;
    if ((ticks < kTicksPerLateProbe || ticks % kTicksPerLateProbe == 0) && blocks_others(*wait))
      follow(*wait, {{wait->id, ticks, agent_.worker_table().self().info.id}, call_title(*wait->request)});
  }
}

// NOLINTBEGIN(misc-no-recursion): kMaxProbeHops bounds it

void WaitGraph::follow(Wait& wait, const Probe& probe) {
  const std::pair mark(probe.fields.origin, probe.fields.round);
  if (wait.how == How::kInSubtask || is_over(wait) || std::exchange(wait.last_probe, mark) == mark) return;
  if (wait.value) {
    if (const RequestPtr creation = creation_of(wait.value)) visit(creation, probe);
    return;
  }
  WireWriter metadata;
  metadata.put(probe.fields).put_text(probe.chain);
  if (waits_for_reader(wait)) {
    wait.request->link->send_control_in_metadata(kReaderProbe, metadata.bytes(), 0, wait.request->header.id);
  } else if (Link* link = link_of(wait.call)) {
    // A reader whose next item is on its way no longer depends on the generator.
    if (const ItemQueue* items = link->items_of(wait.call); items != nullptr && !items->empty()) return;
    link->send_control_in_metadata(kProbe, metadata.bytes(), 0, wait.call);
  }
}

void WaitGraph::visit(const RequestPtr& request, Probe probe) {
  if (request->abandoned || request->finished || ++probe.fields.hops > kMaxProbeHops) return;
  probe.extend(" waits for ", call_title(*request));
  if (request->is_method() && (!request->started || request->on_event_loop))
    visit_holder(request, *request, *request->actor, probe);
  if (request->on_event_loop) visit_holder(request, *request, agent_.event_loop(), probe);
  probe.extend(", which", "");
  for (Wait* wait : List<Wait*>(request->waits)) follow(*wait, probe);
}

void WaitGraph::visit_holder(const RequestPtr& victim, const IncomingRequest& needer, const Turn& turn,
                             Probe probe) {
  const RequestPtr holder = turn.holder();
  if (!holder || holder.get() == &needer) return;
  agent_.engine().dispose(holder);
  const bool is_loop = &turn == &agent_.event_loop();
  probe.extend(is_loop ? ", which needs the event loop, busy with " : ", whose actor is busy with ",
               call_title(*holder));
  Probe onward = probe;
  onward.extend(", which", "");
  const std::pair origin(probe.fields.origin, probe.fields.worker);
  for (Wait* wait : List<Wait*>(holder->waits)) {
    if (!is_blocking(*wait) || is_over(*wait)) continue;
    const std::pair own(wait->id, agent_.worker_table().self().info.id);
    if (own < origin) follow(*wait, onward);
    if (own != origin) continue;
    const char* advice = waits_for_reader(*wait)
                             ? "Read the stream to its end or close it first, or make the "
                               "generator an `async def`"
                             : "Do not wait for that call, or await it in an `async def`";
    return victim->link->dispatcher().abandon(
        victim, InvalidArgument(fmt::format("deadlock: {}. {}", probe.chain, advice)));
  }
  if (holder->on_event_loop && !is_loop) visit_holder(victim, *holder, agent_.event_loop(), probe);
}

void WaitGraph::visit_reader(const Waiter& reader, Probe probe) {
  const RequestPtr request = reader.request.lock();
  agent_.engine().dispose(request);
  probe.extend(" waits for its reader, ",
               request ? call_title(*request) : call_title("a thread", agent_.context()->name()));
  probe.extend(", which", "");
  for (Wait* wait : List<Wait*>(request ? request->waits : blocking_)) {
    if (request || (!wait->request && wait->thread == reader.thread)) follow(*wait, probe);
  }
}

// NOLINTEND(misc-no-recursion)

void WaitGraph::on_probe(Link& link, const Header& header, Bytes metadata) {
  WireReader reader(metadata);
  Probe probe{reader.get<Probe::Fields>(), reader.get_text()};
  if (header.type == kProbe) {
    if (const RequestPtr request = link.dispatcher().find(header.id)) visit(request, std::move(probe));
  } else if (const ItemQueue* items = link.items_of(header.id)) {
    const Waiter* stalled = items->stalled_reader();
    if (stalled == nullptr) return;
    const Barrier::State& barrier = agent_.barrier();
    if (!barrier.in_use.pending() || barrier.thread != stalled->thread)
      return visit_reader(*stalled, std::move(probe));
    // The barrier waits for the calls behind the generator, and those matter more than an unread stream.
    link.give_up(header.id, InvalidArgument(fmt::format(
                                "deadlock: {} waits for its reader, which waits at a barrier for the "
                                "actor's other calls. Read the stream to its end or close it first",
                                probe.chain)));
  }
}

Link* WaitGraph::link_of(MessageId call) const {
  for (const std::shared_ptr<Link>& link : agent_.membership().links()) {
    if (link->calls().contains(call)) return link.get();
  }
  return nullptr;
}

RequestPtr WaitGraph::creation_of(const RecordPtr& value) {
  RequestPtr creation =
      value->owned_value ? agent_.references().owned_value_of(value).creation.lock() : nullptr;
  agent_.engine().dispose(creation);
  return creation;
}

std::string WaitGraph::describe_target(const Wait& wait) {
  if (waits_for_reader(wait)) return "its reader";
  if (wait.value) {
    const RequestPtr creation = creation_of(wait.value);
    return creation ? "the result of " + call_title(*creation) : "the value of a reference";
  }
  const Link* link = link_of(wait.call);
  return link != nullptr ? call_title(link->calls().at(wait.call).name(), link->peer().name) : "";
}

std::vector<std::string> WaitGraph::describe(const IncomingRequest& request) {
  std::vector<std::string> reasons;
  const auto add_if_busy = [&](const Turn& turn, std::string_view what) {
    if (const RequestPtr& holder = turn.holder(); holder && holder.get() != &request) {
      reasons.push_back(fmt::format("{}, busy with {} from \"{}\"", what, printable(function_of(*holder)),
                                    holder->link->peer().name));
    }
  };
  if (request.is_method() && (!request.started || request.actor->is_awaited_by(request)))
    add_if_busy(*request.actor, "its actor");
  if (request.on_event_loop && request.waits.empty()) add_if_busy(agent_.event_loop(), "the event loop");
  for (const Wait* wait : request.waits) {
    if (std::string target = describe_target(*wait); !target.empty()) reasons.push_back(std::move(target));
  }
  if (request.on_event_loop && reasons.empty() && !agent_.event_loop().is_held_by(request))
    reasons.emplace_back("something that it awaits");
  if (!request.started && reasons.empty()) {
    reasons.emplace_back(request.dispatched          ? "a free handler thread"
                         : request.parts_missing > 0 ? "its arguments"
                                                     : "an earlier call of its caller");
  }
  return reasons;
}

}  // namespace tensorway::rpc::detail
