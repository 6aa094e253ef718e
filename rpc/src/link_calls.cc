// The parts of `Link` for the calls that this worker makes: from the request to the result.

#include <fmt/format.h>

#include "agent_core.h"
#include "item_queue.h"

namespace tensorway::rpc::detail {
namespace {

/// How long after its time-out a call waits for the callee to say whether it had started.
constexpr std::chrono::milliseconds kCallStateWait{200};
constexpr std::string_view kNoAnswer = "has not answered, and may have started the call";

}  // namespace

std::string status_hint(const std::string& url) {
  return ". To see what each worker is doing, run: tensorway status " + url;
}

Error Link::reason_for_caller(const Error& error) const {
  if (agent_->closed()) return agent_->closed_error();
  constexpr std::string_view kLost = "peer lost: ";
  Error reported = error;
  if (error.kind() == ErrorKind::kClosed) {
    reported = PeerLost(fmt::format("{}worker \"{}\" has shut down", kLost, pipe_->peer_name()));
  } else if (error.kind() == ErrorKind::kPeerLost && member_ != nullptr && member_->epoch > 0 &&
             !std::string_view(error.what()).starts_with(kLost)) {
    // A call to a dead worker takes the old pipe or dials a new one, whichever comes first. Both say "lost".
    reported = PeerLost(fmt::format("{}{}", kLost, error.what()));
  }
  return member_ != nullptr ? with_cause(reported, *member_) : reported;
}

Error Link::lost_response(const Error& error) const {
  if (error.kind() == ErrorKind::kClosed || error.kind() == ErrorKind::kPeerLost)
    return reason_for_caller(error);
  // Whatever the cause, it must not look as if nothing had run.
  return InvalidMessage(fmt::format("the call ran on worker \"{}\", but its response cannot be received: {}",
                                    peer().name, error.what()));
}

Operation<Message> Link::call(OutgoingMessage& request, Timeout timeout, const Delivery& delivery,
                              const std::shared_ptr<const ReceiveTargets>& given_targets,
                              std::shared_ptr<ItemQueue> items) {
  if (delivery.runs_late) request.header.flags |= kRunsLate;
  const ManifestId manifest_id = attach_manifest(request);
  const MessageId id = request.header.id;
  Call& call = calls_
                   .emplace_hint(calls_.end(), id,
                                 Call{Promise<Message>(engine_), request.header.type, request.header.epoch})
                   ->second;
  Future<Message> result = call.result.future();
  call.items = std::move(items);
  if (call.items) ++agent_->waits().open_streams;
  if (!is_control(call.type) && !call.items) begin_work(call.epoch);
  // A control request, such as the long poll of an open group, may be sent from a handler that never waits
  // for it.
  if (!is_control(call.type) && !call.items) call.caller = engine_.mark_blocked();
  call.manifest_id = manifest_id;
  call.given_targets = given_targets;
  call.began = Clock::now();
  call.function.assign(delivery.details.function.begin(), delivery.details.function.end());
  if (request.is_method()) {
    call.method.emplace(request.lane().second,
                        std::min(total_size(request.envelope().buffers), kMaxInlineBytes));
    budget_->begin_method(call.method->first, call.method->second, id);
  }
  if (PeerMetrics* meter = pipe_->meter(); meter != nullptr && !is_control(call.type))
    ++meter->calls_in_flight;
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
    open->second.deadline =
        engine_.start_timer(*timeout, [this, id, limit = *timeout] { time_out(id, limit); });
  }
  return {std::move(result), std::move(sent.released)};
}

Operation<Message> Link::open_stream(OutgoingMessage& request, Timeout timeout, const Delivery& delivery,
                                     ItemStream& items) {
  auto queue = std::make_shared<ItemQueue>(shared_from_this(), request.header.id, timeout);
  items = ItemStream(queue);
  unflushed_ = true;
  return call(request, {}, delivery, nullptr, std::move(queue));
}

const ItemQueue* Link::items_of(MessageId id) const {
  const auto found = calls_.find(id);
  return found != calls_.end() ? found->second.items.get() : nullptr;
}

Error Link::timed_out(Clock::duration limit, std::string_view state) const {
  // A link that was dialled by URL has no member yet.
  const std::string callee =
      member_ != nullptr ? fmt::format("worker \"{}\" at {}", peer().name, peer().url) : pipe_->info().peer;
  // A callee that is silent cannot give the status either.
  const std::string& url = state == kNoAnswer || member_ == nullptr ? agent_->url() : peer().url;
  return TimedOut(fmt::format("RPC ran for more than its time-out of {:g} s: {} {}{}", seconds_of(limit),
                              callee, state, status_hint(url)));
}

bool Link::time_out(MessageId id, Clock::duration limit) {
  const auto found = calls_.find(id);
  if (found == calls_.end()) return false;
  Call& call = found->second;
  if (call.passed) return true;
  if (call.answered || !admitted_ || is_control(call.type)) {
    give_up(id, timed_out(limit, call.answered ? "had started the call, and its response is still on its way"
                                               : kNoAnswer));
    return true;
  }
  call.passed = limit;
  call.deadline = engine_.start_timer(kCallStateWait, [this, id] { end_timed_out(id, kNoAnswer); });
  withdraw(id);
  return true;
}

void Link::end_timed_out(MessageId id, std::string_view state) {
  const auto found = calls_.find(id);
  if (found == calls_.end() || !found->second.passed) return;
  const Error reason = timed_out(*found->second.passed, state);
  end_call(id).fail(reason);
}

void Link::give_up(MessageId id, const Error& reason) {
  Call& call = calls_.at(id);
  if (const std::shared_ptr<Incoming> writing = call.writing) {
    engine_.dispose(shared_from_this());
    call.expired = reason;
    return pipe_->stop_receiving(writing, reason);
  }
  if (!call.passed) withdraw(id);
  end_call(id).fail(reason);
}

void Link::withdraw(MessageId id) {
  unflushed_ = true;
  engine_.dispose(shared_from_this());
  const Call& call = calls_.at(id);
  const bool answered = call.answered;
  // Stop sending the tensors before failing the call: the caller may write them as soon as it sees the
  // result.
  if (const Future<void> sending = call.sending; sending.valid()) pipe_->expire(sending);
  // Also tell the callee first, so that the notice leaves before anything that the caller sends next.
  if (!answered) send_control(kExpired, {}, id);
}

bool Link::reclaim(MessageId id) {
  const auto found = calls_.find(id);
  if (found == calls_.end()) return false;
  const Call& call = found->second;
  if (!call.given_targets && (!call.sending.valid() || call.sending.done())) return false;
  give_up(id, TimedOut("its caller has stopped waiting for it"));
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

void Link::end_queueing(Call& call) {
  if (const auto method = std::exchange(call.method, std::nullopt))
    budget_->end_method(method->first, method->second);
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
  end_queueing(call);
  if (call.items) {
    --agent_->waits().open_streams;
    call.items->on_call_ended();
    engine_.dispose(std::move(call.items));
  } else if (!is_control(call.type)) {
    end_work(call.epoch);
  }
  return std::move(call.result);
}

// A response waits for no handler, so it is received at once, without a receive window.
void Link::on_response(std::shared_ptr<Incoming> incoming, const Header& header,
                       std::shared_ptr<ReceivedReferences> received) {
  pipe_->return_credit(*incoming);
  const auto found = calls_.find(header.id);
  if (found == calls_.end() || found->second.answered) return pipe_->discard(incoming);
  const bool is_item = (header.flags & kItem) != 0;
  if (found->second.passed) {
    pipe_->discard(incoming);
    if (is_item) return;
    return end_timed_out(header.id, header.type == MessageType::EXCEPTION
                                        ? "has failed the call, and may have started it"
                                        : "had started the call, and has finished it too late");
  }
  if (is_item) {
    if (!found->second.items) throw InvalidMessage("it streams to a call that asked for no stream");
    return found->second.items->add(std::move(incoming), header, std::move(received));
  }
  found->second.answered = true;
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
  OnMessage finish = with_references(
      std::move(received),
      [this, self = shared_from_this(), header, request_type](Message* message, const Failure& failure) {
        finish_call(header, request_type, message, failure);
      });
  receive_message(
      *agent_, pipe_, std::move(incoming), header,
      [this, id = header.id, finish = std::move(finish)](Message* message, const Failure& failure) {
        if (stop_writing(id)) finish(message, failure);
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
