#include "request_dispatcher.h"

#include <fmt/format.h>

#include "agent_core.h"
#include "tensorway/rpc/detail/resumable_call.h"

namespace tensorway::rpc::detail {
namespace {

using Bulk = IncomingRequest::Bulk;
using Kind = ReceiveBudget::Kind;

/// The error that a caller gets for a request that never reached its handler.
Error error_for_caller(const Error& error) {
  // This answer races the caller's own timer, and must say the same.
  if (error.kind() == ErrorKind::kTimedOut)
    return TimedOut(std::string("RPC ran for more than its time-out: ") + error.what());
  return error.kind() == ErrorKind::kOverloaded ? error : RemoteError(error.what());
}

}  // namespace

void Window::on_room() { dispatcher->fetch_waiting(*this); }

void RequestDispatcher::add(std::shared_ptr<Incoming> incoming, const Header& header,
                            std::shared_ptr<ReceivedReferences> received) {
  AgentCore& agent = link_.agent();
  const CallDetails details = is_request(header.type) ? details_in(*incoming) : CallDetails();
  if (is_request(header.type) && requests_.contains(header.id))
    throw InvalidMessage("it repeats a call's id");
  auto request = make_pooled<IncomingRequest>();
  request->handler = agent.handler_for(header.type);
  if (!request->handler) {
    link_.pipe().discard(incoming);
    link_.pipe().return_credit(*incoming);
    return link_.fail_request(header, RemoteError("it has no handler for " + to_string(header.type)));
  }
  request->link = link_.shared_from_this();
  request->incoming = std::move(incoming);
  request->received = std::move(received);
  request->header = header;
  request->function.assign(details.function.begin(), details.function.end());
  request->streams = details.streams;
  request->arrived_at = Clock::now();
  request->stream_lane = request->incoming->lane;
  if (request->incoming->lane != kNoLane) request->lane.emplace(request->incoming->lane, ReferenceId());
  // A stream may wait for its actor until another stream is read, which no barrier can bring about.
  if (!request->streams) link_.begin_work(header.epoch);
  if (is_request(header.type)) requests_.emplace_hint(requests_.end(), header.id, request);
  if (const std::shared_ptr<ReceivedReferences>& references = request->received;
      references && references->manifest) {
    if (!references->settled()) {
      ++request->parts_missing;
      references->manifest->on_settled = [this, request] { on_part_ready(request); };
    }
    for (const IncomingManifest::Item& item : references->manifest->items) {
      if (!item.creates || !item.record->owned) continue;
      agent.references().owned_value_of(item.record).creation = request;
      if (is_request(header.type)) creating_[header.id].push_back(item.record);
    }
  }
  const RecordPtr actor = join_actor(request, details);
  if ((header.flags & kNested) != 0) mark_awaited(request);
  await_arguments(request);
  if (request->is_method()) link_.pipe().return_credit(*request->incoming);
  if (actor && !details.actor_name.empty() && !agent.actor_names().claim(details.actor_name, actor))
    abandon(request, name_taken(details.actor_name, agent.context()->name()));
}

RecordPtr RequestDispatcher::join_actor(const RequestPtr& request, const CallDetails& details) {
  // Without its references the request fails before its handler, and so needs no turn.
  if (details.role == CallDetails::Role::kFunction || !request->received || !request->received->manifest)
    return nullptr;
  const Vector<IncomingManifest::Item>& items = request->received->manifest->items;
  const auto item = std::ranges::find(items, details.actor, [](const auto& each) { return each.record->id; });
  if (item == items.end() || !item->record->owned) return nullptr;
  request->role = details.role;
  request->actor_id = details.actor;
  request->actor_record = item->record;
  request->actor = link_.agent().references().turn_of(item->record);
  ++request->actor->calls;
  // All of an actor's device work goes on the same streams, whoever calls, and so keeps its order.
  request->stream_lane = static_cast<Lane>(details.actor.number + details.actor.creator) | 1U << 31;
  if (request->is_method()) {
    request->lane.emplace(kNoLane, details.actor);
  } else {
    request->actor->on_constructor_arrived(request);
  }
  return item->record;
}

void RequestDispatcher::await_arguments(const RequestPtr& request) {
  if (request->lane) {
    LaneQueue& queue = lanes_[*request->lane];
    if (!queue.actor && request->is_method()) queue.actor = request->actor;
    request->place_in_lane = queue.requests.insert(queue.requests.end(), request);
  }
  if (request->incoming->bulk_bytes == 0) return on_part_ready(request);
  // The sender may wait for a GPU stream for any length of time, so the request enters a window only once its
  // transfers have started. In a lane it enters at once, to keep the order.
  request->bulk = Bulk::kAnnounced;
  if (request->lane) enter_window(request);
  link_.pipe().when_started(request->incoming, [this, request] {
    request->sender_ready = true;
    if (request->bulk == Bulk::kAnnounced) enter_window(request);
    if (request->bulk == Bulk::kWaiting) fetch_waiting(*request->window);
  });
}

RequestPtr RequestDispatcher::find(MessageId id) {
  const auto found = requests_.find(id);
  RequestPtr request = found == requests_.end() ? nullptr : found->second.lock();
  link_.engine().dispose(request);
  return request;
}

void RequestDispatcher::finish(IncomingRequest& request) {
  if (std::exchange(request.finished, true) || !is_request(request.header.type)) return;
  requests_.erase(request.header.id);
  creating_.erase(request.header.id);
  if (request.actor) --request.actor->calls;
  if (!request.resumable) return;
  if (request.on_event_loop) --link_.agent().event_loop().calls;
  end_wait_for_room(request);
  link_.engine().defer([unused = std::move(request.on_abandoned)] {});
}

void RequestDispatcher::prioritize(const RequestPtr& request) {
  if (request->started || request->awaited) return;
  // Whatever is ahead of an actor's call counts as awaited through `Turn::awaited`.
  if (request->place_in_lane && !request->is_method()) {
    const LaneQueue& queue = lanes_.at(*request->lane);
    if (const RequestPtr head = queue.head.lock()) {
      link_.engine().dispose(head);
      mark_awaited(head);
    }
    for (auto earlier = queue.requests.begin(); *earlier != request; ++earlier) mark_awaited(*earlier);
  }
  mark_awaited(request);
}

// NOLINTNEXTLINE(misc-no-recursion): once, for the holder of the turn
void RequestDispatcher::mark_awaited(const RequestPtr& request) {
  if (request->started || std::exchange(request->awaited, true)) return;
  if (request->actor) {
    ++request->actor->awaited;
    if (const RequestPtr& holder = request->actor->holder()) holder->link->dispatcher().mark_awaited(holder);
  }
  // Queue a second, awaited task. Whichever of the two starts first runs the handler.
  if (request->dispatched) return dispatch(request);
  if (request->bulk != Bulk::kWaiting) return;
  if (!request->lane) {
    leave_window(*request);
    enter_window(request);
  }
  fetch_waiting(*request->window);
}

Kind RequestDispatcher::kind_of(const IncomingRequest& request) const {
  if (request.lane) {
    const LaneQueue& queue = lanes_.at(*request.lane);
    if (queue.running || queue.requests.front().get() != &request) return Kind::kQueuedInLane;
  }
  if (request.awaited) return Kind::kNested;
  return request.incoming->bulk_bytes <= kSmallMessage ? Kind::kSmall : Kind::kLarge;
}

void RequestDispatcher::enter_window(const RequestPtr& request) {
  LaneQueue* const queue = request->lane ? &lanes_.at(*request->lane) : nullptr;
  Window& window =
      queue != nullptr ? queue->window : windows_.at(static_cast<std::size_t>(kind_of(*request)));
  window.dispatcher = this;
  window.budget = queue != nullptr && queue->actor ? &queue->actor->budget : &link_.agent().receive_budget();
  request->bulk = Bulk::kWaiting;
  request->window = &window;
  request->position = window.waiting.insert(window.waiting.end(), request);
}

void RequestDispatcher::leave_window(IncomingRequest& request) {
  const Bulk was = std::exchange(request.bulk, Bulk::kNone);
  if (was != Bulk::kWaiting && was != Bulk::kFetched) return;
  Window& window = *request.window;
  if (was == Bulk::kWaiting) {
    window.waiting.erase(request.position);
    if (window.waiting.empty()) window.budget->leave(window);
  } else {
    window.bytes -= request.incoming->bulk_bytes;
    window.budget->release(request.kind, request.incoming->bulk_bytes);
  }
  fetch_waiting(window);
}

// Strictly in order, so that no message of a lane holds the window while an earlier one waits for it.
void RequestDispatcher::fetch_waiting(Window& window) {
  AgentCore& agent = link_.agent();
  while (!window.waiting.empty()) {
    const RequestPtr request = window.waiting.front();
    const std::size_t size = request->incoming->bulk_bytes;
    if (!request->sender_ready) return;
    if (window.bytes > 0 && window.bytes + size > agent.context()->config().receive_window) return;
    request->kind = kind_of(*request);
    if (!window.budget->take(request->kind, size, window)) return;
    window.waiting.pop_front();
    if (window.waiting.empty()) window.budget->leave(window);
    window.bytes += size;
    request->bulk = Bulk::kFetched;
    receive_message(agent, link_.shared_pipe(), request->incoming, request->header,
                    [this, request](Message* message, const Failure& failure) {
                      if (message != nullptr) request->message = std::move(*message);
                      request->failure = failure;
                      on_part_ready(request);
                    });
  }
}

void RequestDispatcher::on_part_ready(const RequestPtr& request) {
  if (--request->parts_missing > 0) return;
  request->lane ? advance_lane(*request->lane) : dispatch(request);
}

void RequestDispatcher::advance_lane(const LaneId& lane) {
  const auto entry = lanes_.find(lane);
  LaneQueue& queue = entry->second;
  if (queue.running) return;
  if (queue.requests.empty()) {
    if (!queue.broken) lanes_.erase(entry);
  } else if (queue.requests.front()->parts_missing == 0) {
    RequestPtr next = std::move(queue.requests.front());
    queue.requests.pop_front();
    next->place_in_lane.reset();
    queue.running = true;
    queue.head = next;
    if (queue.broken) next->failure = queue.broken;
    if (!next->is_method() || next->actor->take(next, [this, next] { dispatch(next); }))
      dispatch(std::move(next));
  } else {
    // The first request no longer counts as `kQueuedInLane`, so the budget may have room for it now.
    fetch_waiting(queue.window);
  }
}

void RequestDispatcher::dispatch(RequestPtr request) {
  request->dispatched = true;
  const bool awaited = request->awaited || (request->actor && request->actor->awaited > 0);
  // No credit bounds an actor's abandoned calls, so they must go however busy the handlers are.
  const bool only_to_drop = request->abandoned && request->is_method();
  link_.engine().post(
      only_to_drop ? Engine::Queue::kContinuations : Engine::Queue::kHandlers,
      [this, request = std::move(request)] { run(request); }, awaited);
}

void RequestDispatcher::run(const RequestPtr& request) {
  AgentCore& agent = link_.agent();
  bool wanted = false;
  SlowHandlers::Ticket ticket = 0;
  Failure lost;
  {
    const Engine::Lock lock(link_.engine());
    if (std::exchange(request->started, true)) return;
    if (!request->is_method()) link_.pipe().return_credit(*request->incoming);
    if (request->streams) link_.begin_work(request->header.epoch);
    leave_window(*request);
    wanted = !agent.closed() && !request->abandoned;
    if (request->actor) {
      ticket = agent.slow_handlers().enter();
      if (request->awaited) --request->actor->awaited;
    }
    if (link_.superseded()) request->failure = PeerLost("its sender has been lost, and has come back, since");
    if (request->failure) fail_creations(request->header.id, error_for_caller(*request->failure));
  }
  {
    // A responder that is kept for later must not keep the handler, or its captures, alive.
    const std::shared_ptr<const AnyHandler> handler = std::move(request->handler);
    const CallScope scope(request);
    if (wanted) lost = invoke(request, *handler);
  }
  if (link_.engine().inherited()) return;
  const Engine::Lock lock(link_.engine());
  link_.end_work(request->header.epoch);
  if (ticket != 0) agent.slow_handlers().leave(ticket);
  if (lost || !wanted) finish(*request);
  if (lost && !request->abandoned) link_.fail_request(request->header, error_for_caller(*lost));
  if (request->is_method() && !request->resumable) request->actor->leave(*request);
  if (request->is_method() && !request->finished) link_.send_control(kMethodStarted, {}, request->header.id);
  if (!request->lane) return;
  LaneQueue& queue = lanes_.at(*request->lane);
  queue.running = false;
  if (lost && !queue.broken && (is_one_way(request->header.type) || link_.closed())) {
    queue.broken = RemoteError(std::string("an earlier message of its lane was lost: ") + lost->what());
  }
  advance_lane(*request->lane);
}

Failure RequestDispatcher::invoke(const RequestPtr& request, const AnyHandler& handler) {
  const std::shared_ptr<ReceivedReferences> received = std::move(request->received);
  if (request->failure) return request->failure;
  if (received && received->failure) return received->failure;
  const DevicePlacement& placement = link_.agent().placement();
  std::optional<Streams::Scope> streams;
  Message message;
  if (Failure failure = attempt(ErrorKind::kRemote, [&] {
        const Incoming& incoming = *request->incoming;
        message = request->message ? std::move(*request->message)
                                   : unpack(link_.agent(), incoming, request->header);
        if (received) message.references = std::move(received->references);
        request->response_map = response_map_of(incoming);
        if (request->stream_lane == kNoLane && !placement.streams()->empty())
          request->stream_lane = placement.streams()->next_lane();
        streams.emplace(*placement.streams(), request->stream_lane);
        placement.use_on_current_streams(message.tensors);
      })) {
    return failure;
  }
  request->incoming.reset();

  const auto* one_way = std::get_if<OneWayHandler>(&handler);
  Responder responder(one_way != nullptr ? nullptr : request);
  std::string problem;
  try {
    if (one_way != nullptr) {
      (*one_way)(std::move(message), link_.peer());
    } else if (const auto* plain = std::get_if<Handler>(&handler)) {
      responder.respond((*plain)(std::move(message), link_.peer()));
    } else {
      std::get<AsyncHandler>(handler)(std::move(message), responder);
    }
    return std::nullopt;
  } catch (const std::exception& error) {
    problem = error.what();
  } catch (...) {
    problem = "the handler threw something that is no std::exception";
  }
  if (responder.request_) {
    responder.respond(Message::exception(problem));
  } else {
    link_.engine().log_now(LogLevel::kError, fmt::format("the handler of {} failed: {}",
                                                         to_string(request->header.type), problem));
  }
  return std::nullopt;
}

}  // namespace tensorway::rpc::detail
