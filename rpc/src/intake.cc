#include "intake.h"

#include <fmt/format.h>

#include "agent_core.h"

namespace tensorway::rpc::detail {
namespace {

constexpr std::size_t kSmallMessage = std::size_t{1} << 20;

struct Running {
  const AgentCore* agent;
  Epoch epoch;
};
thread_local Running running{};

/// Of a request that never reached its handler.
Error for_the_caller(const Error& error) {
  // This answer races the caller's own timer, and must say the same.
  if (error.kind() == ErrorKind::kTimedOut)
    return TimedOut(std::string("RPC ran for more than its time-out: ") + error.what());
  return error.kind() == ErrorKind::kOverloaded ? error : RemoteError(error.what());
}

}  // namespace

std::optional<Epoch> Intake::running_epoch(const AgentCore& agent) {
  return running.agent == &agent ? std::optional(running.epoch) : std::nullopt;
}

void Intake::add(std::shared_ptr<Incoming> incoming, const Header& header,
                 std::shared_ptr<Received> received) {
  AgentCore& agent = link_.agent();
  auto request = make_pooled<Request>();
  request->handler = agent.handler_for(header.type);
  if (!request->handler) {
    link_.pipe().discard(incoming);
    link_.pipe().return_credit(*incoming);
    return link_.refuse(header, RemoteError("it has no handler for " + to_string(header.type)));
  }
  request->link = link_.shared_from_this();
  request->incoming = std::move(incoming);
  request->header = header;
  link_.begin_work(header.epoch);
  if (is_request(header.type)) unstarted_.emplace_hint(unstarted_.end(), header.id, request);
  if (received && !received->settled()) {
    ++request->missing;
    received->arrival->then = [this, request] { on_part_ready(request); };
  }
  request->received = std::move(received);

  const Incoming& message = *request->incoming;
  if (message.lane != kNoLane) lanes_[message.lane].requests.push_back(request);
  if (message.bulk_bytes == 0) return on_part_ready(request);
  Window& window = window_of(*request);
  window.waiting.push_back(std::move(request));
  admit(window);
}

bool Intake::cancel(MessageId id) {
  const auto node = unstarted_.extract(id);
  const std::shared_ptr<Request> request = node.empty() ? nullptr : node.mapped().lock();
  if (!request) return false;
  link_.engine().dispose(request);
  request->cancelled = true;
  link_.refuse(request->header, Cancelled("the call was cancelled before it started"));
  return true;
}

Intake::Window& Intake::window_of(const Request& request) {
  const Incoming& incoming = *request.incoming;
  if (incoming.lane != kNoLane) return lanes_.at(incoming.lane).window;
  if ((request.header.flags & kNested) != 0) return windows_[2];
  return windows_[incoming.bulk_bytes <= kSmallMessage ? 0 : 1];
}

// Strictly in order, so that no message of a lane holds the window while an earlier one waits for it.
void Intake::admit(Window& window) {
  const std::size_t limit = link_.agent().context()->config().receive_window;
  for (; !window.waiting.empty(); window.waiting.pop_front()) {
    const std::shared_ptr<Request>& request = window.waiting.front();
    const std::size_t size = request->incoming->bulk_bytes;
    if (window.bytes > 0 && window.bytes + size > limit) return;
    window.bytes += size;
    fetch(link_.agent(), link_.shared_pipe(), request->incoming, request->header,
          [this, request](Message* message, const Failure& failure) {
            if (message != nullptr) request->message = std::move(*message);
            request->failure = failure;
            on_part_ready(request);
          });
  }
}

void Intake::on_part_ready(const std::shared_ptr<Request>& request) {
  if (--request->missing > 0) return;
  const Lane lane = request->incoming->lane;
  lane == kNoLane ? dispatch(request) : advance_lane(lane);
}

void Intake::advance_lane(Lane lane) {
  LaneQueue& queue = lanes_.at(lane);
  if (queue.running) return;
  if (queue.requests.empty()) {
    if (!queue.broken) lanes_.erase(lane);
  } else if (queue.requests.front()->missing == 0) {
    queue.running = true;
    if (queue.broken) queue.requests.front()->failure = queue.broken;
    dispatch(std::move(queue.requests.front()));
    queue.requests.pop_front();
  }
}

void Intake::dispatch(std::shared_ptr<Request> request) {
  const bool nested = (request->header.flags & kNested) != 0;
  link_.engine().post(
      Engine::Queue::kHandlers, [this, request = std::move(request)] { run(request); }, nested);
}

void Intake::run(const std::shared_ptr<Request>& request) {
  AgentCore& agent = link_.agent();
  const Lane lane = request->incoming->lane;
  bool wanted = false;
  Failure lost;
  {
    const Engine::Lock lock(link_.engine());
    link_.pipe().return_credit(*request->incoming);
    if (request->incoming->bulk_bytes > 0) {
      Window& window = window_of(*request);
      window.bytes -= request->incoming->bulk_bytes;
      admit(window);
    }
    unstarted_.erase(request->header.id);
    wanted = !agent.closed() && !request->cancelled;
    if (link_.superseded()) request->failure = PeerLost("its sender has been lost, and has come back, since");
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
  if (lost) link_.refuse(request->header, for_the_caller(*lost));
  if (lane == kNoLane) return;
  LaneQueue& queue = lanes_.at(lane);
  queue.running = false;
  if (lost && !queue.broken && (is_one_way(request->header.type) || link_.closed())) {
    queue.broken = RemoteError(std::string("an earlier message of its lane was lost: ") + lost->what());
  }
  advance_lane(lane);
}

Failure Intake::invoke(const std::shared_ptr<Request>& request, const AnyHandler& handler) {
  const std::shared_ptr<Received> received = std::move(request->received);
  if (request->failure) return request->failure;
  if (received && received->failure) return received->failure;
  const Placement& placement = link_.agent().placement();
  std::optional<Streams::Scope> streams;
  Message message;
  if (Failure failure = attempt([&] {
        const Incoming& incoming = *request->incoming;
        message = request->message ? std::move(*request->message)
                                   : unpack(link_.agent(), incoming, request->header);
        if (received) message.references = std::move(received->references);
        request->response_map = response_map_of(incoming);
        streams.emplace(*placement.streams(), incoming.lane);
        placement.give_to_handler(message.tensors);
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
