#include "link.h"

#include <fmt/format.h>

#include "agent_core.h"

namespace tensorway::rpc::detail {

Link::Link(std::shared_ptr<AgentCore> agent, Peer* member)
    : agent_(std::move(agent)),
      engine_(agent_->engine()),
      member_(member),
      budget_(std::make_shared<RequestBudget>(engine_, agent_->context()->config().max_queued_bytes)) {}

void Link::admit(Peer& member) {
  member_ = &member;
  admitted_ = true;
  if (!closed_) epoch_ = member.epoch;
  for (auto& held : std::exchange(early_messages_, {})) {
    if (closed_ && is_control(held.second.type)) continue;
    if (const Failure violation =
            attempt(ErrorKind::kPeerLost, [&] { route(std::move(held.first), held.second); }))
      pipe_->close(*violation);
  }
}

void Link::reject(const std::string& reason) {
  const std::string text = fmt::format("refused {}: {}", pipe_->info().peer, reason);
  engine_.log(LogLevel::kWarning, text);
  send_control(kReject, std::as_bytes(std::span(reason)));
  pipe_->close(PeerLost(text));
}

void Link::on_reject(const std::string& reason) {
  const std::string text = fmt::format("worker \"{}\" refuses this one: {}", pipe_->peer_name(), reason);
  agent_->open_group().on_rejected(text);
  pipe_->close(PeerLost("peer lost: " + text));
}

void Link::begin_work(Epoch epoch) {
  ++work_;
  agent_->work().begin(epoch);
}

void Link::end_work(Epoch epoch) {
  agent_->work().end(epoch);
  if (--work_ == 0 && leave_ && !closed_) acknowledge(*std::exchange(leave_, {}));
}

void Link::on_closed(PipeEnd& /*pipe*/, const Error& reason) {
  closed_ = true;
  // `InvalidMessage` would tell callers that their calls have not run.
  const bool violation = reason.kind() == ErrorKind::kInvalidMessage;
  const Error error =
      reason_for_caller(violation ? PeerLost(std::string("peer lost: ") + reason.what()) : reason);
  for (auto next = calls_.begin(); next != calls_.end();) {
    const auto call = next++;
    if (!call->second.answered) end_call(call->first).fail(error);
  }
  agent_->membership().on_link_closed(*this, error, reason.kind() == ErrorKind::kClosed);
}

Error Link::reason_for_caller(const Error& error) const {
  if (agent_->closed()) return agent_->closed_error();
  const Error reported =
      error.kind() == ErrorKind::kClosed
          ? PeerLost(fmt::format("peer lost: worker \"{}\" has shut down", pipe_->peer_name()))
          : error;
  return member_ != nullptr ? with_cause(reported, *member_) : reported;
}

Error Link::lost_response(const Error& error) const {
  if (error.kind() == ErrorKind::kClosed || error.kind() == ErrorKind::kPeerLost)
    return reason_for_caller(error);
  // Whatever the cause, it must not look as if nothing had run.
  return InvalidMessage(fmt::format("the call ran on worker \"{}\", but its response cannot be received: {}",
                                    peer().name, error.what()));
}

ManifestId Link::attach_manifest(OutgoingMessage& message) {
  if (message.references.empty() || closed_) return {};
  WireWriter manifest;
  const ManifestId manifest_id = agent_->references().send(peer().id, message.references, manifest);
  Bytes rest = manifest.bytes();
  std::uint8_t continued = 0;
  for (; rest.size() > kManifestPartBytes; rest = rest.subspan(kManifestPartBytes))
    send_control_in_metadata(kManifestPart, rest.first(kManifestPartBytes),
                             std::exchange(continued, kContinued));
  message.header.flags |= kReferences | continued;
  message.append_metadata(rest);
  message.append_metadata(bytes_of(static_cast<std::uint32_t>(rest.size())));
  return manifest_id;
}

Operation<void> Link::send(OutgoingMessage& message, ManifestId manifest_id, Timeout timeout,
                           Callback<void(const Error&)> on_failure) {
  if (manifest_id.number != 0) {
    // The agent outlasts its pipes.
    on_failure = [&references = agent_->references(), to = peer().id, manifest_id,
                  then = std::move(on_failure)](const Error& error) {
      if (then) then(error);
      references.withdraw(to, manifest_id);
    };
  }
  Operation<void> sent = pipe_->send(message.envelope(), timeout, std::move(on_failure));
  if (!is_response(message.header.type)) budget_->charge(message, sent.released);
  return sent;
}

Future<void> Link::room_for(const OutgoingMessage& message, Timeout timeout) {
  return budget_->room(message, timeout, peer().name);
}

Operation<Message> Link::call(OutgoingMessage& request, Timeout timeout, const Delivery& delivery,
                              const std::shared_ptr<const ReceiveTargets>& given_targets) {
  if (delivery.runs_late) request.header.flags |= kRunsLate;
  const ManifestId manifest_id = attach_manifest(request);
  const MessageId id = request.header.id;
  Call& call = calls_
                   .emplace_hint(calls_.end(), id,
                                 Call{Promise<Message>(engine_), request.header.type, request.header.epoch})
                   ->second;
  Future<Message> result = call.result.future();
  if (!is_control(call.type)) begin_work(call.epoch);
  // A control request, such as the long poll of an open group, may be sent from a handler that never waits
  // for it.
  if (!is_control(call.type)) call.caller = engine_.mark_blocked();
  call.manifest_id = manifest_id;
  call.given_targets = given_targets;
  if (PeerMetrics* meter = pipe_->meter(); meter != nullptr && !is_control(call.type)) {
    ++meter->calls_in_flight;
    call.began = Clock::now();
  }
  auto on_failure = [self = weak_from_this(), id](const Error& error) {
    const std::shared_ptr<Link> link = self.lock();
    if (!link) return;
    link->engine_.dispose(link);
    const auto found = link->calls_.find(id);
    if (found == link->calls_.end() || found->second.answered || error.kind() == ErrorKind::kTimedOut) return;
    link->end_call(id).fail(link->reason_for_caller(error));
  };
  Operation<void> sent =
      send(request, manifest_id, delivery.arrives_late ? Timeout() : timeout, std::move(on_failure));
  const auto open = calls_.find(id);
  if (open == calls_.end()) return {std::move(result), std::move(sent.released)};
  if (!delivery.arrives_late && !sent.released.done()) open->second.sending = sent.result;
  if (timeout) {
    // Capturing `this` is safe: every call ends, which cancels its timer, before the link is destroyed.
    open->second.deadline = engine_.start_timer(*timeout, [this, id, limit = *timeout] {
      expire(id, TimedOut(fmt::format("RPC ran for more than its time-out of {:g} s: worker \"{}\" has not "
                                      "answered, and may have started it",
                                      std::chrono::duration<double>(limit).count(), peer().name)));
    });
  }
  return {std::move(result), std::move(sent.released)};
}

void Link::expire(MessageId id, const Error& reason) {
  unflushed_ = true;
  // Each step can end the pipe, and the call with it.
  engine_.dispose(shared_from_this());
  Call& call = calls_.at(id);
  if (const std::shared_ptr<Incoming> writing = call.writing) {
    call.expired = reason;
    return pipe_->stop_receiving(writing, reason);
  }
  const bool answered = call.answered;
  // Stop sending the tensors before failing the call: the caller may write them as soon as it sees the
  // result.
  if (const Future<void> sending = call.sending; sending.valid()) pipe_->expire(sending);
  // Also tell the callee first, so that the notice leaves before anything that the caller sends next.
  if (!answered) send_control(kExpired, {}, id);
  end_call(id).fail(reason);
}

bool Link::reclaim(MessageId id) {
  const auto found = calls_.find(id);
  if (found == calls_.end()) return false;
  const Call& call = found->second;
  if (!call.given_targets && (!call.sending.valid() || call.sending.done())) return false;
  expire(id, TimedOut("its caller has stopped waiting for it"));
  return true;
}

Future<bool> Link::cancel(MessageId id) {
  const auto found = calls_.find(id);
  if (found == calls_.end()) return {};
  Promise<bool>& cancelled = found->second.cancelled;
  if (cancelled.pending()) return cancelled.future();
  Future<bool> answer = (cancelled = Promise<bool>(engine_)).future();
  send_control(kCancel, {}, id);
  return answer;
}

Promise<Message> Link::end_call(MessageId id, bool succeeded) {
  const auto node = calls_.extract(id);
  if (node.empty()) return {};
  Call& call = node.mapped();
  engine_.cancel_timer(call.deadline);
  tensorway::detail::EngineCore::mark_unblocked(call.caller);
  engine_.dispose(std::const_pointer_cast<ReceiveTargets>(std::move(call.given_targets)));
  call.cancelled.succeed(false);
  if (PeerMetrics* meter = pipe_->meter(); meter != nullptr && !is_control(call.type)) {
    --meter->calls_in_flight;
    succeeded ? meter->call_latency.add(Clock::now() - call.began) : void(++meter->call_errors);
  }
  if (!is_control(call.type)) end_work(call.epoch);
  return std::move(call.result);
}

Operation<void> Link::post(OutgoingMessage& message, Timeout timeout) {
  const ManifestId manifest_id = attach_manifest(message);
  agent_->work().begin(message.header.epoch);
  agent_->work().end(message.header.epoch);
  unflushed_ = true;
  return send(message, manifest_id, timeout, {});
}

Future<void> Link::respond(OutgoingMessage& response) {
  Future<void> released = agent_->context()->ready();
  Failure failure = attempt(ErrorKind::kRemote, [&] {
    const Operation<void> sent = send(response, attach_manifest(response), {}, {});
    released = sent.released;
    if (sent.result.done() && sent.result.failure() &&
        sent.result.failure()->kind() == ErrorKind::kInvalidMessage) {
      sent.result.failure()->raise();
    }
  });
  if (failure) {
    const std::string text = std::string("cannot send the response: ") + failure->what();
    OutgoingMessage fallback(Message::exception(text, response.header.id), kNoLane, Traffic::kReply);
    pipe_->send(fallback.envelope(), {}, {});
  }
  return released;
}

Future<void> Link::respond_from_handler(MessageId id, OutgoingMessage& response) {
  dispatcher_.on_answered(id);
  Future<void> released = respond(response);
  agent_->response_budget().charge(response.private_bytes, released, agent_);
  return released;
}

void Link::fail_request(const Header& header, const Error& error) {
  if (!is_request(header.type)) {
    return engine_.log(LogLevel::kError, fmt::format("dropped {} from worker \"{}\": {}",
                                                     to_string(header.type), peer().name, error.what()));
  }
  OutgoingMessage response(Message::exception(error, header.id), kNoLane, Traffic::kReply);
  response.header.error = error.kind();
  respond(response);
}

void Link::send_control(MessageType type, Bytes payload, MessageId id) {
  std::string text(chars_of(payload));
  // `kReply` traffic is sent even if the pipe's queue is full.
  OutgoingMessage message({type, std::move(text), {}, id}, kNoLane, Traffic::kReply);
  respond(message);
}

void Link::send_control_in_metadata(MessageType type, Bytes contents, std::uint8_t flags) {
  OutgoingMessage message({type}, kNoLane, Traffic::kReply);
  message.header.flags = flags;
  message.append_metadata(contents);
  respond(message);
}

void Link::on_message(PipeEnd& /*pipe*/, std::shared_ptr<Incoming> incoming) {
  const Header header = header_of(*incoming);
  if (header.type != kReject && hello_.has_value() == (header.type == kHello))
    throw InvalidMessage("its hello is out of turn");
  if (header.type != kHello && header.type != kReject) {
    if (admitted_) return route(std::move(incoming), header);
    early_messages_.emplace_back(std::move(incoming), header);
    return;
  }
  const std::byte* data = incoming->inline_data[0];
  const Bytes payload(data, data != nullptr ? incoming->buffers[0].size : 0);
  if (header.type == kReject) return on_reject({reinterpret_cast<const char*>(data), payload.size()});
  hello_ = Hello::read(WireReader(payload));
  pipe_->discard(incoming);
  pipe_->return_credit(*incoming);
  agent_->membership().on_hello(*this);
}

void Link::route(std::shared_ptr<Incoming> incoming, Header header) {
  std::shared_ptr<ReceivedReferences> received = read_manifest(*incoming, header);
  if (is_response(header.type)) return on_response(std::move(incoming), header, std::move(received));
  if (!is_control(header.type)) {
    if (agent_->worker_table().open()) header.epoch = kOthersEpoch;
    return dispatcher_.add(std::move(incoming), header, std::move(received));
  }
  pipe_->discard(incoming);
  pipe_->return_credit(*incoming);
  handle_control(header, incoming->metadata.subspan(sizeof header));
}

void Link::continue_manifest(const Header& header, Bytes part) {
  if ((header.flags & kContinued) == 0) manifest_.clear();
  if (manifest_.size() + part.size() > Ledger::manifest_size(agent_->context()->config().max_buffers))
    throw InvalidMessage("a message has more references than this end's limit (max_buffers)");
  manifest_.insert(manifest_.end(), part.begin(), part.end());
}

std::shared_ptr<ReceivedReferences> Link::read_manifest(const Incoming& incoming, const Header& header) {
  if ((header.flags & kReferences) == 0) return nullptr;
  if (closed_) {
    // The ledger would wait for ever for notes from this peer.
    return make_pooled<ReceivedReferences>(
        ReceivedReferences{{}, PeerLost("its sender is gone, and with it its references"), {}});
  }
  continue_manifest(header, manifest_of(incoming));
  return agent_->references().receive(peer().id, std::exchange(manifest_, {}));
}

void Link::handle_control(const Header& header, Bytes metadata) {
  const bool open_group = agent_->worker_table().open();
  if (header.type == kNotes) {
    agent_->references().on_frame(peer().id, metadata);
  } else if (header.type == kManifestPart) {
    continue_manifest(header, metadata);
  } else if (header.type == kCancel) {
    if (!dispatcher_.cancel(header.id)) send_control(kCancelRefused, {}, header.id);
  } else if (header.type == kExpired) {
    dispatcher_.expire(header.id);
  } else if (header.type == kFatalError) {
    member_->fatal_error = chars_of(metadata.first(std::min(metadata.size(), kMaxCauseBytes)));
    acknowledge(header.id);
  } else if (header.type == kCancelRefused) {
    if (const auto found = calls_.find(header.id); found != calls_.end())
      found->second.cancelled.succeed(false);
  } else if (header.type == kFlush) {
    acknowledge(header.id);
  } else if (header.type == kPing) {
    send_control(kPong);
  } else if (header.type == kPong) {
    agent_->membership().on_pong(*member_);
    agent_->coordinator().on_pong(peer());
  } else if (header.type == kBarrier && !open_group) {
    agent_->coordinator().on_report(*this, header);
  } else if (header.type == kLeave && open_group) {
    agent_->membership().on_contact(*member_, (header.flags & kWithdrawn) == 0);
    agent_->open_group().follow_leader();
    if (work_ == 0 || !member_->left) return acknowledge(header.id);
    // The peer has abandoned any earlier `kLeave`, so that one is answered now.
    if (const auto earlier = std::exchange(leave_, header.id)) acknowledge(*earlier);
  } else if (!open_group || !agent_->open_group().handle(*this, header, metadata)) {
    fail_request(header, RemoteError("it has no handler for " + to_string(header.type)));
  }
}

// A response waits for no handler, so it is received at once, without a receive window.
void Link::on_response(std::shared_ptr<Incoming> incoming, const Header& header,
                       std::shared_ptr<ReceivedReferences> received) {
  pipe_->return_credit(*incoming);
  const auto found = calls_.find(header.id);
  if (found == calls_.end() || std::exchange(found->second.answered, true)) return pipe_->discard(incoming);
  const MessageType request_type = found->second.type;
  if (header.error == ErrorKind::kCancelled) found->second.cancelled.succeed(true);
  const std::shared_ptr<const ReceiveTargets> given_targets =
      (header.flags & kInPlace) != 0 ? found->second.given_targets : nullptr;
  if (given_targets) found->second.writing = incoming;
  // The handler has run, so the callee has settled the request's references.
  if (const ManifestId manifest_id = found->second.manifest_id;
      manifest_id.number != 0 && header.type != MessageType::EXCEPTION)
    agent_->references().accepted(peer().id, manifest_id);
  if (given_targets) {
    const std::span<const BufferInfo> tensors = std::span(incoming->buffers).subspan(1);
    if (const Failure failure = tensorway::detail::target_mismatch(
            tensors.last(std::min(tensors.size(), given_targets->targets.size())), given_targets->targets)) {
      pipe_->discard(incoming);
      return end_call(header.id).fail(InvalidArgument(
          fmt::format("the response of worker \"{}\" does not fit its targets, or their device map: {}",
                      peer().name, failure->what())));
    }
  }
  receive_message(
      *agent_, pipe_, std::move(incoming), header,
      [self = shared_from_this(), header, request_type, received = std::move(received)](
          Message* message, const Failure& failure) {
        if (!self->stop_writing(header.id)) return;
        if (message == nullptr || !received) return self->finish_call(header, request_type, message, failure);
        if (received->failure) return self->finish_call(header, request_type, nullptr, received->failure);
        message->references = std::move(received->references);
        if (received->settled()) return self->finish_call(header, request_type, message, failure);
        received->manifest->on_settled = [self, header, request_type, kept = std::move(*message)]() mutable {
          self->finish_call(header, request_type, &kept, std::nullopt);
        };
      },
      given_targets);
}

bool Link::stop_writing(MessageId id) {
  const auto found = calls_.find(id);
  if (found == calls_.end()) return false;
  found->second.writing.reset();
  const Failure expired = found->second.expired;
  if (expired) end_call(id).fail(*expired);
  return !expired;
}

void Link::finish_call(const Header& header, MessageType request_type, Message* message,
                       const Failure& failure) {
  Promise<Message> result = end_call(header.id, message != nullptr && header.type != MessageType::EXCEPTION);
  if (message == nullptr) return result.fail(lost_response(*failure));
  const MessageType expected = is_control(request_type) ? kControlResponse : response_type(request_type);
  if (header.type == expected) return result.succeed(std::move(*message));
  const std::string& name = peer().name;
  if (header.type == MessageType::EXCEPTION)
    return result.fail(Error(header.error, fmt::format("on worker \"{}\": {}", name, message->payload)));
  result.fail(InvalidMessage(fmt::format("worker \"{}\" answered with {} instead of {}", name,
                                         to_string(header.type), to_string(expected))));
}

}  // namespace tensorway::rpc::detail
