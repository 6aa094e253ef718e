#include "agent_core.h"

#include <fmt/format.h>

#include <algorithm>

#include "tensorway/backend/process.h"
#include "tensorway/detail/user_key.h"
#include "tensorway/rpc/detail/resumable_call.h"

namespace tensorway::rpc::detail {
namespace {

/// Unsent responses to all peers together may keep this many times `max_queued_bytes` alive.
constexpr std::size_t kResponseBudgetFactor = 16;

}  // namespace

AgentCore::AgentCore(std::shared_ptr<ContextCore> context, DevicePlacement placement)
    : context_(std::move(context)),
      placement_(std::move(placement)),
      receive_budget_(context_->config().receive_window),
      response_budget_(engine(), kResponseBudgetFactor * context_->config().max_queued_bytes,
                       placement_.options().handler_threads) {}

std::shared_ptr<AgentCore> AgentCore::create(std::string name, Registry registry, Config config,
                                             const AgentOptions& options) {
  check_worker_name(name);
  if (options.handler_threads == 0) throw InvalidArgument("an agent needs at least one handler thread");
  if (config.secret.empty()) config.status_secret = tensorway::detail::status_secret();
  DevicePlacement placement(name, registry, options);
  auto self = std::make_shared<AgentCore>(
      ContextCore::create(std::move(name), std::move(registry), std::move(config)), std::move(placement));
  try {
    self->listener_ = self->context_->listen(options.url, self);
  } catch (...) {
    self->shutdown();
    throw;
  }
  // The agent outlasts its handlers.
  self->add_handler(MessageType::COLLECT_CYCLES_REQ,
                    Handler([&cycles = self->cycles_](const Message& request, const WorkerInfo& /*caller*/) {
                      return cycles.serve(request);
                    }));
  const Engine::Lock lock(self->engine());
  self->engine().set_limit(Engine::Queue::kHandlers, options.handler_threads);
  return self;
}

WorkerTable& AgentCore::worker_table() const {
  // A fork may have left the table's mutex locked.
  engine().refuse_if_inherited();
  if (!started()) throw InvalidArgument("the agent does not know its group yet; call start first");
  return *worker_table_;
}

Error AgentCore::closed_error() const {
  return Closed(fmt::format("worker \"{}\" was shut down", context_->name()));
}

void AgentCore::require_unstarted(const char* message_if_started) const {
  if (closed_) closed_error().raise();
  if (started()) throw InvalidArgument(message_if_started);
}

void AgentCore::add_handler(MessageType type, AnyHandler handler) {
  const bool one_way = std::holds_alternative<OneWayHandler>(handler);
  if (is_control(type) || !(one_way ? is_one_way(type) : is_request(type))) {
    throw InvalidArgument(
        fmt::format("{} is not a {} type", to_string(type), one_way ? "one-way" : "request"));
  }
  if (std::visit([](const auto& function) { return !function; }, handler))
    throw InvalidArgument("the handler is empty");
  const auto shared = std::make_shared<const AnyHandler>(std::move(handler));
  const Engine::Lock lock(engine());
  require_unstarted("handlers must be registered before start");
  if (!handlers_.emplace(type, shared).second)
    throw InvalidArgument(to_string(type) + " has a handler already");
}

std::shared_ptr<const AnyHandler> AgentCore::handler_for(MessageType type) const {
  const auto found = handlers_.find(type);
  return found == handlers_.end() ? nullptr : found->second;
}

void AgentCore::on_member_change(Membership::OnChange callback) {
  if (!callback) throw InvalidArgument("the callback is empty");
  auto shared = std::make_shared<const Membership::OnChange>(std::move(callback));
  const Engine::Lock lock(engine());
  require_unstarted("the membership callback must be set before start");
  shared = membership_.set_callback(shared);
}

void AgentCore::start(std::vector<WorkerInfo> workers, bool open) {
  auto worker_table = std::make_unique<WorkerTable>(std::move(workers), context_->name(), open);
  for (const auto& [name, map] : placement_.options().device_maps) {
    if (!open && worker_table->find(name) == nullptr)
      throw InvalidArgument(fmt::format("there is a device map for \"{}\", but no such worker", name));
  }
  const Engine::Lock lock(engine());
  require_unstarted("the agent has started already");
  worker_table_ = std::move(worker_table);
  references_.start(worker_table_->self().info.id, WireReader(random_nonce()).get<std::uint64_t>());
  started_.store(true, std::memory_order_release);
  membership_.start();
}

std::vector<WorkerInfo> AgentCore::workers() {
  WorkerTable& group = worker_table();
  std::vector<WorkerInfo> workers;
  const Engine::Lock lock(engine());
  if (group.open()) {
    workers.push_back(group.self().info);
    for (const auto& [seniority, peer] : open_group_.present()) {
      if (!peer->left) workers.push_back(peer->info);
    }
    std::ranges::sort(workers, {}, &WorkerInfo::id);
  } else {
    for (const Peer& peer : group.peers()) workers.push_back(peer.info);
  }
  return workers;
}

Reference AgentCore::own(std::shared_ptr<Value> value) {
  static_cast<void>(worker_table());
  const Engine::Lock lock(engine());
  return references_.own(std::move(value));
}

Reference AgentCore::reserve(WorkerId owner, bool actor) {
  static_cast<void>(worker_table().at(owner));
  const Engine::Lock lock(engine());
  return references_.reserve(owner, actor);
}

void AgentCore::set_tracer(Tracer tracer) {
  const Engine::Lock lock(engine());
  require_unstarted("the tracer must be set before start");
  cycles_.swap_tracer(tracer);
}

void AgentCore::check_references(const Message& message) const {
  const std::size_t limit = context_->config().max_buffers;
  if (message.references.size() > limit) {
    throw InvalidMessage(fmt::format("a message with {} references is over the limit of {} (max_buffers)",
                                     message.references.size(), limit));
  }
  for (const Reference& reference : message.references) {
    if (&ReferenceManager::handle_of(reference).core != this)
      throw InvalidArgument("cannot send a reference that belongs to another agent, or to an earlier group");
  }
}

Epoch AgentCore::current_epoch() const {
  // A stream, or a task that outlasts its call, may never end, and must not hold up a barrier for ever.
  const RequestPtr& request = CallScope::current(*this);
  const bool detached = !request || request->streams || (request->resumable && request->finished);
  return detached ? work_counter_.current_epoch : request->header.epoch;
}

Future<void> AgentCore::room_in_budget(Link& link, const OutgoingMessage& message, Timeout timeout) {
  RequestBudget& budget = link.budget();
  const std::string& peer = link.peer().name;
  const ReferenceId& actor = message.lane().second;
  const RequestPtr& current = CallScope::current(*this);
  const bool on_event_loop = current && current->on_event_loop;
  // A wait would stop every coroutine, or keep the actor from the very methods that make room. So only the
  // number of calls is limited here.
  if (on_event_loop || (message.is_method() && current && current->actor_id == actor)) {
    if (budget.queued_calls(actor) < context_->config().max_queued_messages) return {};
    return Promise<void>::failed(
        engine(), Overloaded("the actor's queue is full (max_queued_messages), and neither a coroutine "
                             "nor the actor itself can wait for room; try again later"));
  }
  Future<void> room = message.is_method() ? budget.room_for_method(actor, timeout, peer) : Future<void>();
  return room.valid() ? room : budget.room(message, timeout, peer);
}

template <typename T, typename How>
Operation<T> AgentCore::send(WorkerId to, Message message, SendOptions options, const Delivery& delivery,
                             How how) {
  Peer& peer = worker_table().at(to);
  const WorkerInfo& worker = peer.info;
  check_references(message);
  if (delivery.device_map) check_map(worker.name, *delivery.device_map);
  const DeviceMap& map = delivery.device_map ? *delivery.device_map : placement_.map_to(worker);
  std::shared_ptr<StreamEvents> stream_events =
      placement_.assign_targets(message.tensors, map, worker, DevicePlacement::Direction::kRequest);
  OutgoingMessage outgoing(std::move(message), options.lane,
                           delivery.urgent ? Traffic::kReply : Traffic::kOrdinary, std::move(stream_events));
  if (is_request(outgoing.header.type)) outgoing.attach(delivery.details, map);
  outgoing.envelope().check_limits(context_->config());
  if (is_request(outgoing.header.type) && (engine().on_own_thread() || CallScope::current(*this)))
    outgoing.header.flags |= kNested;
  Operation<T> operation;
  bool within_budget = true;
  std::optional<Waiting> waiting;
  const auto try_sending = [&]() -> Future<void> {
    if (closed_) return Promise<void>::failed(engine(), closed_error());
    if (peer.left) return Promise<void>::failed(engine(), left_error(peer));
    Link& link = membership_.link_to(peer);
    if (!delivery.urgent) {
      if (Future<void> room = link.pipe().room(options.timeout); room.valid()) return room;
      if (Future<void> room =
              within_budget ? room_in_budget(link, outgoing, options.timeout) : Future<void>();
          room.valid()) {
        // The lock is released between this and the wait.
        engine().defer([this, &waiting, room, ahead = link.budget().last_method(outgoing.lane().second)] {
          waiting.emplace(borrow(), ahead, Waiting::How::kForRoom, room);
        });
        return room;
      }
    }
    outgoing.header.id = ++last_id_;
    outgoing.header.epoch = current_epoch();
    operation = how(link, outgoing, options.timeout);
    return {};
  };
  Failure refused = tensorway::detail::with_room(engine(), options, try_sending);
  if (refused && refused->kind() == ErrorKind::kTimedOut && delivery.arrives_late) {
    // The request must arrive despite its time-out. Its copies exist already, so waiting for the budget would
    // save no memory.
    within_budget = false;
    options.timeout = Clock::duration();
    refused = tensorway::detail::with_room(engine(), options, try_sending);
  }
  if (!refused) return operation;
  if (refused->kind() == ErrorKind::kTimedOut) refused = TimedOut(refused->what() + status_hint(worker.url));
  const Engine::Lock lock(engine());
  references().refused(to, outgoing.references, *refused);
  return {Promise<T>::failed(engine(), *refused), context_->ready()};
}

PendingCall AgentCore::call(WorkerId to, Message request, const SendOptions& options,
                            const Delivery& delivery) {
  if (!request.is_request() || is_control(request.type)) {
    throw InvalidArgument(
        fmt::format("cannot call with {}, which is not a request type", to_string(request.type)));
  }
  std::shared_ptr<const ReceiveTargets> given_targets;
  if (!delivery.targets.empty()) given_targets = placement_.receive_targets(delivery);
  MessageId id = 0;
  ItemStream items;
  Operation<Message> operation = send<Message>(
      to, std::move(request), options, delivery, [&](Link& link, OutgoingMessage& outgoing, Timeout timeout) {
        id = outgoing.header.id;
        if (delivery.details.streams) return link.open_stream(outgoing, timeout, delivery, items);
        return link.call(outgoing, timeout, delivery, given_targets);
      });
  return {std::move(operation), id, std::move(items)};
}

Future<bool> AgentCore::cancel(const PendingCall& call) {
  const Engine::Lock lock(engine());
  for (const auto& link : membership_.links()) {
    if (Future<bool> answer = link->cancel(call.id); answer.valid()) return answer;
  }
  Promise<bool> over(engine());
  Future<bool> answer = over.future();
  over.succeed(call.result.done() && call.result.failure() &&
               call.result.failure()->kind() == ErrorKind::kCancelled);
  return answer;
}

void AgentCore::reclaim(const PendingCall& call) {
  bool ending = false;
  {
    const Engine::Lock lock(engine());
    for (const auto& link : std::set(membership_.links())) {
      engine().dispose(link);
      ending |= link->reclaim(call.id);
    }
  }
  if (ending) call.result.wait();
}

void AgentCore::announce_failure(std::string_view cause, Clock::duration timeout) {
  const Clock::time_point deadline = Clock::now() + timeout;
  WorkerTable& group = worker_table();
  std::vector<Future<Message>> receipts;
  {
    const Engine::Lock lock(engine());
    for (Peer& peer : group.peers()) {
      if (&peer == &group.self() || (group.open() && !peer.connected)) continue;
      OutgoingMessage notice({.type = kFatalError, .id = ++last_id_}, kNoLane, Traffic::kReply);
      notice.append_metadata(std::as_bytes(std::span(cause.substr(0, kMaxCauseBytes))));
      // A peer that cannot be reached will report this worker's loss without the cause.
      attempt(ErrorKind::kPeerLost,
              [&] { receipts.push_back(membership_.link_to(peer).call(notice, {}).result); });
    }
  }
  for (const Future<Message>& receipt : receipts)
    static_cast<void>(receipt.wait_for(deadline - Clock::now()));
}

Operation<void> AgentCore::post(WorkerId to, Message message, const SendOptions& options) {
  if (!message.is_one_way() || is_control(message.type)) {
    throw InvalidArgument(
        fmt::format("cannot post {}, which is not a one-way type", to_string(message.type)));
  }
  return send<void>(to, std::move(message), options, {}, std::mem_fn(&Link::post));
}

Future<Message> AgentCore::call_control(Link& link, Header header, Bytes metadata, Timeout timeout) {
  // `kReply` traffic is sent even if the pipe's queue is full.
  OutgoingMessage request({.type = header.type, .id = ++last_id_}, kNoLane, Traffic::kReply);
  request.header.flags = header.flags;
  request.header.epoch = header.epoch;
  request.append_metadata(metadata);
  return link.call(request, timeout).result;
}

Future<Message> AgentCore::call_control(Peer& to, Header header, Bytes metadata, Timeout timeout) {
  try {
    return call_control(membership_.link_to(to), header, metadata, timeout);
  } catch (const Error& error) {
    return Promise<Message>::failed(engine(), error);
  }
}

std::vector<Future<Message>> AgentCore::flush_links() {
  std::vector<Future<Message>> flushes;
  for (const auto& link : membership_.links()) {
    if (link->take_unflushed()) link->last_flush = call_control(*link, {.type = kFlush});
    // This includes a flush that an earlier barrier started before it timed out.
    if (link->last_flush.valid() && !link->last_flush.done()) flushes.push_back(link->last_flush);
  }
  return flushes;
}

std::optional<PipeInfo> AgentCore::pipe_info(WorkerId to) {
  const Peer& peer = worker_table().at(to);
  const Engine::Lock lock(engine());
  return peer.links.empty() ? std::nullopt : std::optional(peer.links.front()->pipe().info());
}

void AgentCore::close() {
  decltype(handlers_) handlers;
  const Engine::Lock lock(engine());
  closed_ = true;
  handlers.swap(handlers_);
  work_counter_.wake();
  engine().defer([callback = membership_.set_callback(nullptr)] {});
  // Close all pipes under the same lock, so that no request arrives to find its handler gone.
  if (listener_) listener_->close();
  open_group_.close();
  membership_.close();
  // Calls of callers that were lost earlier may still wait for their actors.
  for (const std::shared_ptr<Link>& link : membership_.links_with_requests()) link->dispatcher().on_closed();
  references_.close();
  actor_names_.close();
  slow_handlers_.close();
  waits_.close();
}

void AgentCore::shutdown() {
  close();
  context_->close();
}

}  // namespace tensorway::rpc::detail
