#include "link.h"

#include <fmt/format.h>

#include "agent_core.h"
#include "status.h"

namespace tensorway::rpc::detail {

Link::Link(std::shared_ptr<AgentCore> agent, Peer* member)
    : agent_(std::move(agent)),
      engine_(agent_->engine()),
      member_(member),
      budget_(std::make_shared<RequestBudget>(engine_, agent_->context()->config())) {}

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
  dispatcher_.on_closed();
  agent_->membership().on_link_closed(*this, error, reason.kind() == ErrorKind::kClosed);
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

Operation<void> Link::post(OutgoingMessage& message, Timeout timeout) {
  const ManifestId manifest_id = attach_manifest(message);
  agent_->work().begin(message.header.epoch);
  agent_->work().end(message.header.epoch);
  unflushed_ = true;
  return send(message, manifest_id, timeout, {});
}

Link::SentResponse Link::respond(OutgoingMessage& response) {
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
  return {std::move(released), failure.has_value()};
}

Link::SentResponse Link::respond_from_handler(OutgoingMessage& response) {
  SentResponse sent = respond(response);
  agent_->response_budget().charge(response.private_bytes, sent.released, agent_);
  return sent;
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

void Link::send_control_in_metadata(MessageType type, Bytes contents, std::uint8_t flags, MessageId id) {
  OutgoingMessage message({.type = type, .id = id}, kNoLane, Traffic::kReply);
  message.header.flags = flags;
  message.append_metadata(contents);
  respond(message);
}

void Link::on_message(PipeEnd& /*pipe*/, std::shared_ptr<Incoming> incoming) {
  const Header header = header_of(*incoming);
  if (header.type == kGroupStatus) {
    pipe_->discard(incoming);
    pipe_->return_credit(*incoming);
    return serve_status(shared_from_this(), header, incoming->metadata.subspan(sizeof header));
  }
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
  } else if (header.type == kCallState) {
    end_timed_out(header.id, chars_of(metadata));
  } else if (header.type == kMethodStarted) {
    if (const auto found = calls_.find(header.id); found != calls_.end()) end_queueing(found->second);
  } else if (header.type == kStreamCredit) {
    dispatcher_.on_stream_credit(header.id, WireReader(metadata).get<StreamCredit>());
  } else if (header.type == kProbe || header.type == kReaderProbe) {
    agent_->waits().on_probe(*this, header, metadata);
  } else if (header.type == kFindActor) {
    const Reference* actor = agent_->actor_names().find(chars_of(metadata));
    acknowledge(header.id, actor != nullptr ? bytes_of(actor->id()) : Bytes());
  } else if (header.type == kStatus) {
    serve_status(shared_from_this(), header, metadata);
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

}  // namespace tensorway::rpc::detail
