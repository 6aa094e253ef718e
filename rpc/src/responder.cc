// The handles through which handlers act on their requests.

#include <fmt/format.h>

#include "agent_core.h"
#include "tensorway/detail/handle.h"
#include "tensorway/rpc/detail/item_stream.h"
#include "tensorway/rpc/detail/resumable_call.h"

namespace tensorway::rpc {
namespace {

using tensorway::detail::alive;

thread_local const detail::CallScope* innermost_scope = nullptr;

detail::OutgoingMessage pack_response(const detail::IncomingRequest& request, Message response,
                                      bool is_item) {
  const MessageType type = request.header.type;
  const auto outgoing = [&](Message message) {
    message.id = request.header.id;
    request.link->agent().check_references(message);
    std::shared_ptr<detail::StreamEvents> stream_events = request.link->agent().placement().assign_targets(
        message.tensors, request.response_map, request.link->peer(),
        detail::DevicePlacement::Direction::kResponse);
    return detail::OutgoingMessage(std::move(message), kNoLane, detail::Traffic::kReply,
                                   std::move(stream_events));
  };
  try {
    const MessageType expected = response_type(type);
    // An item lacks the wrappers that only the end of a call has.
    if (!is_item && response.type != expected && response.type != MessageType::EXCEPTION) {
      throw InvalidMessage(
          fmt::format("its type is {} instead of {}", to_string(response.type), to_string(expected)));
    }
    return outgoing(std::move(response));
  } catch (const Error& error) {
    return outgoing(
        Message::exception(fmt::format("cannot send the response to {}: {}", to_string(type), error.what())));
  }
}

}  // namespace

Responder::Responder(std::shared_ptr<detail::IncomingRequest> request) : request_(std::move(request)) {}

Responder::Responder(Responder&& other) noexcept = default;

Responder& Responder::operator=(Responder&& other) noexcept {
  Responder taken(std::move(other));
  std::swap(request_, taken.request_);
  return *this;
}

Responder::~Responder() {
  if (request_ && !request_->link->engine().inherited())
    respond(Message::exception("the handler dropped the request without an answer"));
}

const WorkerInfo& Responder::caller() const { return alive(request_).link->peer(); }

bool Responder::expired() const { return alive(request_).expired || request_->overdue; }

Future<void> Responder::respond(Message response) {
  detail::OutgoingMessage outgoing = pack_response(alive(request_), std::move(response), /*is_item=*/false);
  const std::shared_ptr<detail::IncomingRequest> request = std::move(request_);
  detail::Link& link = *request->link;
  const Engine::Lock lock(link.engine());
  link.dispatcher().finish(*request);
  return request->abandoned ? link.agent().context()->ready() : link.respond_from_handler(outgoing).released;
}

namespace detail {

CallDetails details_of(const Responder& responder) {
  const IncomingRequest& request = alive(RequestDispatcher::request_of(responder));
  return {.role = request.role, .streams = request.streams};
}

ResumableCall::ResumableCall(const Responder& responder, On on)
    : request_(RequestDispatcher::request_of(responder)) {
  Link& link = *alive(request_).link;
  const Engine::Lock lock(link.engine());
  request_->resumable = true;
  request_->on_event_loop = on == On::kEventLoop;
  if (request_->on_event_loop) ++link.agent().event_loop().calls;
  if (request_->overdue) link.dispatcher().expire(request_->header.id);
  if (request_->cancel_refused) link.dispatcher().cancel(request_->header.id);
  if (link.closed()) link.dispatcher().on_caller_lost(request_);
}

ResumableCall::~ResumableCall() { end_turn(); }

bool ResumableCall::abandoned() const {
  const Engine::Lock lock(request_->link->engine());
  return request_->abandoned;
}

void ResumableCall::on_abandoned(Callback<void()> action) {
  Engine& engine = request_->link->engine();
  const Engine::Lock lock(engine);
  if (request_->abandoned) return engine.post(Engine::Queue::kContinuations, std::move(action));
  if (!request_->finished) request_->on_abandoned = std::move(action);
}

Future<void> ResumableCall::take_turn() {
  if (!request_->actor) return {};
  const Engine::Lock lock(request_->link->engine());
  Promise<void> granted(request_->link->engine());
  const Future<void> turn = granted.future();
  return request_->actor->take(request_, [granted = std::move(granted)]() mutable { granted.succeed(); })
             ? Future<void>()
             : turn;
}

void ResumableCall::end_turn() {
  if (!request_->actor || request_->link->engine().inherited()) return;
  const Engine::Lock lock(request_->link->engine());
  request_->actor->leave(*request_);
}

Future<void> ResumableCall::send_item(Message item) {
  OutgoingMessage outgoing = pack_response(*request_, std::move(item), /*is_item=*/true);
  // An item that cannot be sent has become an error, which ends the call.
  const bool sendable = outgoing.header.type != MessageType::EXCEPTION;
  if (sendable) outgoing.header.flags |= kItem;
  Link& link = *request_->link;
  const Engine::Lock lock(link.engine());
  if (!request_->abandoned && (link.respond_from_handler(outgoing).replaced || !sendable))
    link.dispatcher().mark_abandoned(*request_);
  if (request_->abandoned) return link.agent().context()->ready();
  ++request_->unread.items;
  request_->unread.bytes += total_size(outgoing.envelope().buffers);
  return link.dispatcher().room_for_item(request_);
}

CallScope::CallScope(std::shared_ptr<IncomingRequest> request)
    : request_(std::move(request)), outer_(std::exchange(innermost_scope, this)) {}

CallScope::CallScope(const Responder& responder) : CallScope(RequestDispatcher::request_of(responder)) {}

CallScope::~CallScope() { innermost_scope = outer_; }

const std::shared_ptr<IncomingRequest>& CallScope::current(const AgentCore& agent) {
  static const std::shared_ptr<IncomingRequest> none;
  const CallScope* scope = innermost_scope;
  return scope != nullptr && &scope->request_->link->agent() == &agent ? scope->request_ : none;
}

CallScope::Step::Step(const ResumableCall& call)
    : scope_(call.request_),
      streams_(*call.request_->link->agent().placement().streams(), call.request_->stream_lane) {
  AgentCore& agent = call.request_->link->agent();
  agent.placement().streams()->make_current(call.request_->current_streams);
  const Engine::Lock lock(agent.engine());
  if (call.request_->on_event_loop) {
    // The loop has one thread, so its turn is always free here.
    agent.event_loop().take(call.request_, [] {});
  } else {
    slow_handler_ticket_ = agent.slow_handlers().enter();
  }
}

CallScope::Step::~Step() {
  AgentCore& agent = scope_.request_->link->agent();
  if (agent.engine().inherited()) return;
  // Only a failed device throws here, and its next use reports that.
  attempt(ErrorKind::kInvalidArgument,
          [&] { scope_.request_->current_streams = agent.placement().streams()->current(); });
  const Engine::Lock lock(agent.engine());
  slow_handler_ticket_ != 0 ? agent.slow_handlers().leave(slow_handler_ticket_)
                            : agent.event_loop().leave(*scope_.request_);
}

}  // namespace detail
}  // namespace tensorway::rpc
