#include "request_dispatcher.h"

#include <fmt/format.h>

#include "agent_core.h"

namespace tensorway::rpc::detail {
namespace {

using Kind = ReceiveBudget::Kind;

struct RunningHandler {
  const AgentCore* agent;
  Epoch epoch;
};
thread_local RunningHandler running{};

/// The error that a caller gets for a request that never reached its handler.
Error error_for_caller(const Error& error) {
  // This answer races the caller's own timer, and must say the same.
  if (error.kind() == ErrorKind::kTimedOut)
    return TimedOut(std::string("RPC ran for more than its time-out: ") + error.what());
  return error.kind() == ErrorKind::kOverloaded ? error : RemoteError(error.what());
}

}  // namespace

std::optional<Epoch> RequestDispatcher::running_epoch(const AgentCore& agent) {
  return running.agent == &agent ? std::optional(running.epoch) : std::nullopt;
}

void RequestDispatcher::add(std::shared_ptr<Incoming> incoming, const Header& header,
                            std::shared_ptr<ReceivedReferences> received) {
  AgentCore& agent = link_.agent();
  auto request = make_pooled<IncomingRequest>();
  request->handler = agent.handler_for(header.type);
  if (!request->handler) {
    link_.pipe().discard(incoming);
    link_.pipe().return_credit(*incoming);
    return link_.fail_request(header, RemoteError("it has no handler for " + to_string(header.type)));
  }
  request->link = link_.shared_from_this();
  request->incoming = std::move(incoming);
  request->header = header;
  request->awaited = (header.flags & kNested) != 0;
  link_.begin_work(header.epoch);
  if (is_request(header.type)) unstarted_.emplace_hint(unstarted_.end(), header.id, request);
  if (received && !received->settled()) {
    ++request->parts_missing;
    received->manifest->on_settled = [this, request] { on_part_ready(request); };
  }
  if (received && received->manifest) {
    for (const IncomingManifest::Item& item : received->manifest->items) {
      if (!item.creates || !item.record->owned) continue;
      agent.references().owned_value_of(item.record).creation = request;
      if (is_request(header.type)) creating_[header.id].push_back(item.record);
    }
  }
  request->received = std::move(received);

  const Incoming& message = *request->incoming;
  if (message.lane != kNoLane) lanes_[message.lane].requests.push_back(request);
  if (message.bulk_bytes == 0) return on_part_ready(request);
  // The sender may wait for a GPU stream for any length of time, so the request enters a window only once its
  // transfers have started. In a lane it enters at once, to keep the order.
  request->bulk = IncomingRequest::Bulk::kAnnounced;
  if (message.lane != kNoLane) enter_window(request);
  link_.pipe().when_started(request->incoming, [this, request] {
    request->sender_ready = true;
    if (request->bulk == IncomingRequest::Bulk::kAnnounced) enter_window(request);
    if (request->bulk == IncomingRequest::Bulk::kWaiting) fetch_waiting(*request->window);
  });
}

bool RequestDispatcher::cancel(MessageId id) {
  const auto found = unstarted_.find(id);
  const std::shared_ptr<IncomingRequest> request = found == unstarted_.end() ? nullptr : found->second.lock();
  if (request) drop_unstarted(request, Cancelled("the call was cancelled before it started"));
  return request != nullptr;
}

void RequestDispatcher::expire(MessageId id) {
  const TimedOut late("RPC ran for more than its time-out, and its caller has given it up");
  fail_creations(id, late);
  const auto found = unstarted_.find(id);
  const std::shared_ptr<IncomingRequest> request = found == unstarted_.end() ? nullptr : found->second.lock();
  if (!request) return;
  link_.engine().dispose(request);
  request->expired = true;
  if ((request->header.flags & kRunsLate) == 0) drop_unstarted(request, late);
}

void RequestDispatcher::drop_unstarted(const std::shared_ptr<IncomingRequest>& request, const Error& reason) {
  link_.engine().dispose(request);
  unstarted_.erase(request->header.id);
  request->cancelled = true;
  fail_creations(request->header.id, reason);
  const bool unfetched =
      request->bulk == IncomingRequest::Bulk::kAnnounced || request->bulk == IncomingRequest::Bulk::kWaiting;
  if (unfetched) {
    leave_window(*request);
    link_.pipe().discard(request->incoming);
    on_part_ready(request);
  } else if (request->bulk == IncomingRequest::Bulk::kFetched) {
    link_.pipe().stop_receiving(request->incoming, reason);
  }
  link_.fail_request(request->header, reason);
}

void RequestDispatcher::fail_creations(MessageId id, const Error& reason) {
  const auto node = creating_.extract(id);
  if (node.empty()) return;
  for (const RecordPtr& record : node.mapped()) {
    if (!record->owned_value) continue;
    link_.agent().references().owned_value_of(record).promise.fail(
        Error(reason.kind(), std::string("RRef creation failed: ") + reason.what()));
  }
}

void RequestDispatcher::on_answered(MessageId id) { creating_.erase(id); }

void RequestDispatcher::prioritize(const std::shared_ptr<IncomingRequest>& request) {
  if (request->started || request->awaited) return;
  if (const Lane lane = request->incoming->lane; lane != kNoLane && !request->dispatched) {
    const LaneQueue& queue = lanes_.at(lane);
    if (const std::shared_ptr<IncomingRequest> head = queue.head.lock()) {
      link_.engine().dispose(head);
      mark_awaited(head);
    }
    for (auto earlier = queue.requests.begin(); *earlier != request; ++earlier) mark_awaited(*earlier);
  }
  mark_awaited(request);
}

void RequestDispatcher::mark_awaited(const std::shared_ptr<IncomingRequest>& request) {
  if (request->started || std::exchange(request->awaited, true)) return;
  // Queue a second, awaited task. Whichever of the two starts first runs the handler.
  if (request->dispatched) return dispatch(request);
  if (request->bulk != IncomingRequest::Bulk::kWaiting) return;
  if (request->incoming->lane == kNoLane) {
    leave_window(*request);
    enter_window(request);
  }
  fetch_waiting(*request->window);
}

Kind RequestDispatcher::kind_of(const IncomingRequest& request) const {
  const Incoming& incoming = *request.incoming;
  if (incoming.lane != kNoLane) {
    const LaneQueue& queue = lanes_.at(incoming.lane);
    if (queue.running || queue.requests.front().get() != &request) return Kind::kQueuedInLane;
  }
  if (request.awaited) return Kind::kNested;
  return incoming.bulk_bytes <= kSmallMessage ? Kind::kSmall : Kind::kLarge;
}

void RequestDispatcher::enter_window(const std::shared_ptr<IncomingRequest>& request) {
  const Lane lane = request->incoming->lane;
  Window& window =
      lane != kNoLane ? lanes_.at(lane).window : windows_.at(static_cast<std::size_t>(kind_of(*request)));
  request->bulk = IncomingRequest::Bulk::kWaiting;
  request->window = &window;
  request->position = window.waiting.insert(window.waiting.end(), request);
  ++waiting_;
}

void RequestDispatcher::leave_window(IncomingRequest& request) {
  const IncomingRequest::Bulk was = std::exchange(request.bulk, IncomingRequest::Bulk::kNone);
  ReceiveBudget& budget = link_.agent().receive_budget();
  if (was == IncomingRequest::Bulk::kWaiting) {
    request.window->waiting.erase(request.position);
    if (--waiting_ == 0) budget.leave(*this);
  } else if (was == IncomingRequest::Bulk::kFetched) {
    request.window->bytes -= request.incoming->bulk_bytes;
    budget.release(request.kind, request.incoming->bulk_bytes);
  } else {
    return;
  }
  fetch_waiting(*request.window);
}

// Strictly in order, so that no message of a lane holds the window while an earlier one waits for it.
void RequestDispatcher::fetch_waiting(Window& window) {
  AgentCore& agent = link_.agent();
  while (!window.waiting.empty()) {
    const std::shared_ptr<IncomingRequest> request = window.waiting.front();
    const std::size_t size = request->incoming->bulk_bytes;
    if (!request->sender_ready) return;
    if (window.bytes > 0 && window.bytes + size > agent.context()->config().receive_window) return;
    request->kind = kind_of(*request);
    if (!agent.receive_budget().take(request->kind, size, *this)) return;
    window.waiting.pop_front();
    if (--waiting_ == 0) agent.receive_budget().leave(*this);
    window.bytes += size;
    request->bulk = IncomingRequest::Bulk::kFetched;
    receive_message(agent, link_.shared_pipe(), request->incoming, request->header,
                    [this, request](Message* message, const Failure& failure) {
                      if (message != nullptr) request->message = std::move(*message);
                      request->failure = failure;
                      on_part_ready(request);
                    });
  }
}

void RequestDispatcher::on_turn(Kind kind) {
  if (kind != Kind::kQueuedInLane) fetch_waiting(windows_.at(static_cast<std::size_t>(kind)));
  for (auto& [lane, queue] : lanes_) fetch_waiting(queue.window);
}

void RequestDispatcher::on_part_ready(const std::shared_ptr<IncomingRequest>& request) {
  if (--request->parts_missing > 0) return;
  const Lane lane = request->incoming->lane;
  lane == kNoLane ? dispatch(request) : advance_lane(lane);
}

void RequestDispatcher::advance_lane(Lane lane) {
  LaneQueue& queue = lanes_.at(lane);
  if (queue.running) return;
  if (queue.requests.empty()) {
    if (!queue.broken) lanes_.erase(lane);
  } else if (queue.requests.front()->parts_missing == 0) {
    queue.running = true;
    queue.head = queue.requests.front();
    if (queue.broken) queue.requests.front()->failure = queue.broken;
    dispatch(std::move(queue.requests.front()));
    queue.requests.pop_front();
  } else {
    // The first request no longer counts as `kQueuedInLane`, so the budget may have room for it now.
    fetch_waiting(queue.window);
  }
}

void RequestDispatcher::dispatch(std::shared_ptr<IncomingRequest> request) {
  request->dispatched = true;
  const bool awaited = request->awaited;
  link_.engine().post(
      Engine::Queue::kHandlers, [this, request = std::move(request)] { run(request); }, awaited);
}

void RequestDispatcher::run(const std::shared_ptr<IncomingRequest>& request) {
  AgentCore& agent = link_.agent();
  Lane lane = kNoLane;
  bool wanted = false;
  Failure lost;
  {
    const Engine::Lock lock(link_.engine());
    if (std::exchange(request->started, true)) return;
    lane = request->incoming->lane;
    link_.pipe().return_credit(*request->incoming);
    leave_window(*request);
    unstarted_.erase(request->header.id);
    wanted = !agent.closed() && !request->cancelled;
    if (link_.superseded()) request->failure = PeerLost("its sender has been lost, and has come back, since");
    if (request->failure) fail_creations(request->header.id, error_for_caller(*request->failure));
  }
  {
    // A responder that is kept for later must not keep the handler, or its captures, alive.
    const std::shared_ptr<const AnyHandler> handler = std::move(request->handler);
    running = {&agent, request->header.epoch};
    if (wanted) lost = invoke(request, *handler);
    running = {};
  }
  if (link_.engine().inherited()) return;
  const Engine::Lock lock(link_.engine());
  link_.end_work(request->header.epoch);
  if (lost || !wanted) on_answered(request->header.id);
  if (lost) link_.fail_request(request->header, error_for_caller(*lost));
  if (lane == kNoLane) return;
  LaneQueue& queue = lanes_.at(lane);
  queue.running = false;
  if (lost && !queue.broken && (is_one_way(request->header.type) || link_.closed())) {
    queue.broken = RemoteError(std::string("an earlier message of its lane was lost: ") + lost->what());
  }
  advance_lane(lane);
}

Failure RequestDispatcher::invoke(const std::shared_ptr<IncomingRequest>& request,
                                  const AnyHandler& handler) {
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
        streams.emplace(*placement.streams(), incoming.lane);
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
