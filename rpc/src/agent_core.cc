#include "agent_core.h"

#include <fmt/format.h>

#include <algorithm>

namespace tensorway::rpc::detail {

std::shared_ptr<AgentCore> AgentCore::create(std::string name, Registry registry, Config config,
                                             const AgentOptions& options) {
  check_worker_name(name);
  if (options.handler_threads == 0) throw InvalidArgument("an agent needs at least one handler thread");
  Placement placement(name, registry, options);
  auto self = std::make_shared<AgentCore>(
      ContextCore::create(std::move(name), std::move(registry), std::move(config)), std::move(placement));
  try {
    self->listener_ = self->context_->listen(options.url, self);
  } catch (...) {
    self->shutdown();
    throw;
  }
  const Engine::Lock lock(self->engine());
  self->engine().set_limit(Engine::Queue::kHandlers, options.handler_threads);
  return self;
}

const Roster& AgentCore::roster() const {
  if (!started()) throw InvalidArgument("the agent does not know its group yet; call start first");
  return *roster_;
}

Error AgentCore::closed_error() const {
  return Closed(fmt::format("worker \"{}\" was shut down", context_->name()));
}

void AgentCore::add_handler(MessageType type, AnyHandler handler) {
  const bool one_way = std::holds_alternative<OneWayHandler>(handler);
  if (is_agents_own(type) || !(one_way ? is_one_way(type) : is_request(type))) {
    throw InvalidArgument(
        fmt::format("{} is not a {} type", to_string(type), one_way ? "one-way" : "request"));
  }
  if (std::visit([](const auto& function) { return !function; }, handler))
    throw InvalidArgument("the handler is empty");
  const auto shared = std::make_shared<const AnyHandler>(std::move(handler));
  const Engine::Lock lock(engine());
  if (closed_) closed_error().raise();
  if (started()) throw InvalidArgument("handlers must be registered before start");
  if (!handlers_.emplace(type, shared).second)
    throw InvalidArgument(to_string(type) + " has a handler already");
}

std::shared_ptr<const AnyHandler> AgentCore::handler_for(MessageType type) const {
  const auto found = handlers_.find(type);
  return found == handlers_.end() ? nullptr : found->second;
}

void AgentCore::start(std::vector<WorkerInfo> workers) {
  auto roster = std::make_unique<const Roster>(std::move(workers), context_->name());
  for (const auto& [name, map] : placement_.maps()) {
    if (roster->find(name) == nullptr)
      throw InvalidArgument(fmt::format("there is a device map for \"{}\", but no such worker", name));
  }
  const Engine::Lock lock(engine());
  if (closed_) closed_error().raise();
  if (started()) throw InvalidArgument("the agent has started already");
  roster_ = std::move(roster);
  outgoing_.resize(roster_->workers().size());
  started_.store(true, std::memory_order_release);
  for (auto& link : std::exchange(departed_, {})) {
    link->identify();
    engine().dispose(std::move(link));
  }
  for (const auto& link : std::set(links_)) link->identify();
}

template <typename T>
Operation<T> AgentCore::send(WorkerId to, Message message, SendOptions options,
                             Operation<T> (Link::*how)(Packed&, Timeout)) {
  const WorkerInfo& worker = roster().at(to);
  const DeviceMap& map = placement_.map_to(worker);
  std::shared_ptr<Marks> marks = placement_.direct(message.tensors, map, worker, Placement::Way::kRequest);
  Packed packed(std::move(message), options.lane, Traffic::kOrdinary, std::move(marks));
  if (is_request(packed.header.type)) packed.attach(map);
  Operation<T> operation;
  const Failure refused = tensorway::detail::with_room(engine(), options, [&]() -> Future<void> {
    if (closed_) return Promise<void>::failed(engine(), closed_error());
    Link& link = link_to(worker);
    if (Future<void> room = link.pipe().room(options.timeout); room.valid()) return room;
    packed.header.id = ++last_id_;
    packed.header.epoch = Intake::running_epoch(*this).value_or(activity_.current);
    if (is_request(packed.header.type) && engine().on_own_thread()) packed.header.flags = kNested;
    operation = (link.*how)(packed, options.timeout);
    return {};
  });
  if (!refused) return operation;
  const Engine::Lock lock(engine());
  return {Promise<T>::failed(engine(), *refused), context_->ready()};
}

Operation<Message> AgentCore::call(WorkerId to, Message request, const SendOptions& options) {
  if (!request.is_request() || is_agents_own(request.type)) {
    throw InvalidArgument(
        fmt::format("cannot call with {}, which is not a request type", to_string(request.type)));
  }
  return send(to, std::move(request), options, &Link::call);
}

Operation<void> AgentCore::post(WorkerId to, Message message, const SendOptions& options) {
  if (!message.is_one_way() || is_agents_own(message.type)) {
    throw InvalidArgument(
        fmt::format("cannot post {}, which is not a one-way type", to_string(message.type)));
  }
  return send(to, std::move(message), options, &Link::post);
}

Future<Message> AgentCore::call_own(const WorkerInfo& to, MessageType type, std::uint8_t flags, Epoch epoch) {
  // As a reply would, it passes a full queue.
  Packed request({.type = type, .id = ++last_id_}, kNoLane, Traffic::kReply);
  request.header.flags = flags;
  request.header.epoch = epoch;
  try {
    return link_to(to).call(request, {}).result;
  } catch (const Error& error) {
    return Promise<Message>::failed(engine(), error);
  }
}

std::vector<Future<Message>> AgentCore::flush_links() {
  std::vector<Future<Message>> flushes;
  for (Link* link : outgoing_) {
    if (link == nullptr) continue;
    if (link->take_unflushed()) link->last_flush = call_own(link->peer(), kFlush);
    // Also one that an abandoned barrier has left under way.
    if (link->last_flush.valid() && !link->last_flush.done()) flushes.push_back(link->last_flush);
  }
  return flushes;
}

Link& AgentCore::link_to(const WorkerInfo& worker) {
  if (closed_) closed_error().raise();
  Link*& outgoing = outgoing_[roster_->index(worker)];
  if (outgoing != nullptr) return *outgoing;
  auto link = std::make_shared<Link>(shared_from_this(), &worker);
  link->attach(context_->connect(worker.url, worker.name, link));
  outgoing = links_.insert(std::move(link)).first->get();
  return *outgoing;
}

std::shared_ptr<PipeEnd::Sink> AgentCore::on_pipe(std::shared_ptr<PipeEnd> pipe) {
  auto link = std::make_shared<Link>(shared_from_this(), nullptr);
  link->attach(std::move(pipe));
  return *links_.insert(std::move(link)).first;
}

void AgentCore::on_link_open(Link& link) {
  Link*& outgoing = outgoing_[roster_->index(link.peer())];
  if (outgoing == nullptr) outgoing = &link;
  coordinator_.on_link_open(link.peer());
}

void AgentCore::on_link_closed(Link& link, const WorkerInfo* peer, const Error& reason) {
  links_.erase(link.shared_from_this());
  if (peer == nullptr) {
    if (link.holds_messages() && !started() && !closed_) departed_.push_back(link.shared_from_this());
    return;
  }
  const auto other =
      std::ranges::find_if(links_, [peer](const auto& candidate) { return candidate->is_to(*peer); });
  Link*& outgoing = outgoing_[roster_->index(*peer)];
  if (outgoing == &link) outgoing = other == links_.end() ? nullptr : other->get();
  coordinator_.on_link_closed(link, other == links_.end(), reason);
}

std::optional<PipeInfo> AgentCore::pipe_info(WorkerId to) {
  const std::size_t index = roster().index(roster().at(to));
  const Engine::Lock lock(engine());
  return outgoing_[index] != nullptr ? std::optional(outgoing_[index]->pipe().info()) : std::nullopt;
}

void AgentCore::close() {
  decltype(handlers_) handlers;
  const Engine::Lock lock(engine());
  closed_ = true;
  handlers.swap(handlers_);
  activity_.wake();
  for (auto& link : std::exchange(departed_, {})) engine().dispose(std::move(link));
  // At once, so that nothing comes in to find the handlers gone.
  if (listener_) listener_->close();
  for (const auto& link : std::set(links_)) link->pipe().close(closed_error());
}

void AgentCore::shutdown() {
  close();
  context_->close();
}

}  // namespace tensorway::rpc::detail
