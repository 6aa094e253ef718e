#include "link.h"

#include <fmt/format.h>

#include "agent_core.h"

namespace tensorway::rpc::detail {

Link::Link(std::shared_ptr<AgentCore> agent, const WorkerInfo* peer)
    : agent_(std::move(agent)), engine_(agent_->engine()), peer_(peer) {}

void Link::on_open(PipeEnd& /*pipe*/) {
  open_ = true;
  peer_ != nullptr ? agent_->on_link_open(*this) : identify();
}

void Link::identify() {
  if (peer_ != nullptr || !open_ || !agent_->started()) return;
  peer_ = agent_->roster().find(pipe_->peer_name());
  if (peer_ == nullptr) {
    engine_.log(LogLevel::kWarning,
                fmt::format("refused {}, which is not in this group", pipe_->info().peer));
    return pipe_->close(Closed("it is not in this group"));
  }
  if (!closed_) agent_->on_link_open(*this);
  for (auto& [incoming, header] : std::exchange(held_, {})) {
    if (!closed_ || !is_agents_own(header.type)) take_in(std::move(incoming), header);
  }
}

void Link::on_closed(PipeEnd& /*pipe*/, const Error& reason) {
  const Error error = translate(reason);
  for (auto next = calls_.begin(); next != calls_.end();) {
    const auto call = next++;
    if (!call->second.answered) end_call(call->first).fail(error);
  }
  closed_ = true;
  agent_->on_link_closed(*this, peer_, error);
}

Error Link::translate(const Error& error) const {
  if (agent_->closed()) return agent_->closed_error();
  if (error.kind() != ErrorKind::kClosed) return error;
  return PeerLost(fmt::format("lost worker \"{}\": it has shut down", pipe_->peer_name()));
}

Error Link::lost_response(const Error& error) const {
  if (error.kind() == ErrorKind::kClosed || error.kind() == ErrorKind::kPeerLost) return translate(error);
  // Whatever the cause, it must not look as if nothing had run.
  return InvalidMessage(fmt::format("the call ran on worker \"{}\", but its response cannot be received: {}",
                                    peer_->name, error.what()));
}

Operation<Message> Link::call(Packed& request, Timeout timeout) {
  const MessageId id = request.header.id;
  Call& call = calls_
                   .emplace_hint(calls_.end(), id,
                                 Call{Promise<Message>(engine_), request.header.type, request.header.epoch})
                   ->second;
  Future<Message> result = call.result.future();
  if (!is_agents_own(call.type)) agent_->activity().begin(call.epoch);
  call.loan = engine_.lend();
  auto on_failure = [self = weak_from_this(), id](const Error& error) {
    const std::shared_ptr<Link> link = self.lock();
    if (!link) return;
    link->engine_.dispose(link);
    const auto found = link->calls_.find(id);
    if (found == link->calls_.end() || found->second.answered || error.kind() == ErrorKind::kTimedOut) return;
    link->end_call(id).fail(link->translate(error));
  };
  Future<void> released = pipe_->send(request.envelope(), timeout, std::move(on_failure)).released;

  // Started after the send's timer, so that the tensors are taken back before the caller hears of it. Trivial
  // captures are enough: the call is ended, and the timer cancelled, before the link goes.
  if (const auto open = calls_.find(id); timeout && open != calls_.end()) {
    open->second.deadline = engine_.start_timer(*timeout, [this, id, limit = *timeout] {
      unflushed_ = true;
      end_call(id).fail(
          TimedOut(fmt::format("RPC ran for more than its time-out of {:g} s: worker \"{}\" has not "
                               "answered, and may still run it",
                               std::chrono::duration<double>(limit).count(), peer_->name)));
    });
  }
  return {std::move(result), std::move(released)};
}

Promise<Message> Link::end_call(MessageId id) {
  const auto node = calls_.extract(id);
  if (node.empty()) return {};
  Call& call = node.mapped();
  engine_.cancel_timer(call.deadline);
  engine_.end_loan(call.loan);
  if (!is_agents_own(call.type)) agent_->activity().end(call.epoch);
  return std::move(call.result);
}

Operation<void> Link::post(Packed& message, Timeout timeout) {
  agent_->activity().begin(message.header.epoch);
  agent_->activity().end(message.header.epoch);
  unflushed_ = true;
  return pipe_->send(message.envelope(), timeout, {});
}

void Link::refuse(const Header& header, const Error& error) {
  if (!is_request(header.type)) {
    return engine_.log(LogLevel::kError, fmt::format("dropped {} from worker \"{}\": {}",
                                                     to_string(header.type), peer_->name, error.what()));
  }
  Packed response(Message::exception(error, header.id), kNoLane, Traffic::kReply);
  response.header.error = error.kind();
  respond(response);
}

void Link::acknowledge(MessageId id, Bytes payload) {
  std::string text(reinterpret_cast<const char*>(payload.data()), payload.size());
  Packed response({kOwnResponse, std::move(text), {}, id}, kNoLane, Traffic::kReply);
  respond(response);
}

void Link::on_message(PipeEnd& /*pipe*/, std::shared_ptr<Incoming> incoming) {
  const Header header = header_of(*incoming);
  if (peer_ != nullptr) return take_in(std::move(incoming), header);
  held_.emplace_back(std::move(incoming), header);
}

void Link::take_in(std::shared_ptr<Incoming> incoming, const Header& header) {
  if (is_response(header.type)) return on_response(std::move(incoming), header);
  if (header.type != kFlush && header.type != kBarrier) return intake_.add(std::move(incoming), header);
  pipe_->discard(incoming);
  pipe_->return_credit(*incoming);
  header.type == kFlush ? acknowledge(header.id) : agent_->coordinator().on_report(*this, header);
}

// A response is wanted at once and waits for no handler, so it needs no window.
void Link::on_response(std::shared_ptr<Incoming> incoming, const Header& header) {
  pipe_->return_credit(*incoming);
  const auto found = calls_.find(header.id);
  if (found == calls_.end() || std::exchange(found->second.answered, true)) return pipe_->discard(incoming);
  const MessageType expected = response_type(found->second.type);
  fetch(*agent_, pipe_, std::move(incoming), header,
        [self = shared_from_this(), header, expected](Message* message, const Failure& failure) {
          Promise<Message> result = self->end_call(header.id);
          if (message == nullptr) return result.fail(self->lost_response(*failure));
          if (header.type == expected) return result.succeed(std::move(*message));
          const std::string& name = self->peer_->name;
          if (header.type == MessageType::EXCEPTION) {
            return result.fail(
                Error(header.error, fmt::format("on worker \"{}\": {}", name, message->payload)));
          }
          result.fail(InvalidMessage(fmt::format("worker \"{}\" answered with {} instead of {}", name,
                                                 to_string(header.type), to_string(expected))));
        });
}

}  // namespace tensorway::rpc::detail
