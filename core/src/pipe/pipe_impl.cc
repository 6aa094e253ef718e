#include "pipe/pipe_impl.h"

#include "tensorway/detail/receive_targets.h"

namespace tensorway::detail {

PipeImpl::PipeImpl(std::shared_ptr<ContextCore> context, Callback<void(PipeImpl&, bool)> on_set_up)
    : context_(std::move(context)),
      engine_(context_->engine()),
      on_set_up_(std::move(on_set_up)),
      connecting_(engine_),
      connected_(connecting_.future()),
      waiting_(engine_) {}

void PipeImpl::on_open(PipeEnd& /*pipe*/) {
  connecting_.succeed();
  if (on_set_up_) on_set_up_(*this, true);
}

void PipeImpl::on_message(PipeEnd& /*pipe*/, std::shared_ptr<Incoming> message) {
  if (message->lane != kNoLane) entry_for(*message);
  if (waiting_.empty()) return arrived_.push_back(std::move(message));
  waiting_.take_first().succeed(Descriptor(shared_from_this(), std::move(message)));
}

void PipeImpl::on_closed(PipeEnd& /*pipe*/, const Error& reason) {
  closed_ = reason;
  if (connecting_.pending() && on_set_up_) on_set_up_(*this, false);
  connecting_.fail(reason);
  waiting_.fail_all(reason);
  if (context_->closed()) return abandon(reason);
  if (!lanes_.empty()) context_->notify_at_close(weak_from_this());
}

void PipeImpl::close_locked() {
  const Closed reason("the pipe was closed");
  end_->close(reason);
  abandon(reason);
}

// Drops what has arrived, when this end closes. If only the peer has closed, that can still be received.
void PipeImpl::abandon(const Error& reason) {
  closed_ = reason;
  abandoned_ = true;
  for (const auto& message : arrived_) receives_.erase(message.get());
  arrived_.clear();
  for (const auto& [lane, receives] : lanes_) {
    for (const auto& receive : receives) {
      engine_.cancel_timer(receive->deadline);
      receive->result.fail(reason);
    }
  }
}

Operation<void> PipeImpl::send(Envelope envelope, SendOptions options) {
  envelope.check_limits(context_->config());
  envelope.stream_events = context_->record_stream_events(envelope.buffers);
  Operation<void> operation;
  const Failure refused = with_room(engine_, options, [&] {
    Future<void> room = end_->room(options.timeout);
    if (!room.valid()) operation = end_->send(envelope, options.timeout, {});
    return room;
  });
  if (!refused) return operation;
  const Engine::Lock lock(engine_);
  return {Promise<void>::failed(engine_, *refused), context_->ready()};
}

Future<Descriptor> PipeImpl::next(Timeout timeout) {
  const Engine::Lock lock(engine_);
  if (arrived_.empty()) {
    if (closed_) return Promise<Descriptor>::failed(engine_, *closed_);
    return waiting_.join(timeout,
                         [this] { return "timed out waiting for a message from " + end_->info().peer; });
  }
  Promise<Descriptor> promise(engine_);
  Future<Descriptor> future = promise.future();
  promise.succeed(Descriptor(shared_from_this(), std::move(arrived_.front())));
  arrived_.pop_front();
  return future;
}

Operation<void> PipeImpl::receive(Descriptor& descriptor, std::span<const Buffer> targets, Timeout timeout) {
  engine_.refuse_if_inherited();
  if (descriptor.impl_.get() != this)
    throw InvalidArgument("the descriptor was used already, or is another pipe's");
  if (const Failure failure = target_mismatch(descriptor.buffers(), targets)) failure->raise();
  const std::shared_ptr<StreamEvents> stream_events = context_->record_stream_events(targets);
  descriptor.impl_.reset();
  const std::shared_ptr<Incoming> message = std::move(descriptor.incoming_);
  message->copy_inline(targets);

  const Engine::Lock lock(engine_);
  end_->return_credit(*message);
  if (message->bulk_bytes == 0 && message->lane == kNoLane) return {context_->ready(), context_->ready()};

  Receive& receive = entry_for(*message);
  receive.message = message;
  receive.result = Promise<void>(engine_);
  Future<void> result = receive.future = receive.result.future();
  if (timeout) {
    receive.deadline = engine_.start_timer(*timeout, [this, &receive] {
      receive.result.fail(TimedOut("timed out receiving from " + end_->info().peer));
    });
  }
  // The pipe keeps this object until it has reported every result.
  const auto on_result = [this, &incoming = *message](const Failure& failure) { finish(incoming, failure); };
  return {std::move(result), end_->receive(message, targets, stream_events, on_result)};
}

void PipeImpl::stop_receiving(const Future<void>& result) {
  const Engine::Lock lock(engine_);
  for (const auto& [key, receive] : receives_) {
    if (receive->message && FutureAccess::same(receive->future, result))
      return end_->stop_receiving(std::shared_ptr(receive->message), Cancelled("the receive was given up"));
  }
}

void PipeImpl::discard(const std::shared_ptr<Incoming>& message) {
  const Engine::Lock lock(engine_);
  end_->return_credit(*message);
  end_->discard(message);
  if (message->lane != kNoLane) finish(*message, std::nullopt);
}

PipeImpl::Receive& PipeImpl::entry_for(const Incoming& message) {
  std::shared_ptr<Receive>& receive = receives_[&message];
  if (receive) return *receive;
  receive = make_pooled<Receive>();
  if (message.lane != kNoLane) lanes_[message.lane].push_back(receive);
  return *receive;
}

void PipeImpl::finish(const Incoming& message, const Failure& failure) {
  const std::shared_ptr<Receive> entry = std::move(receives_.extract(&message).mapped());
  Receive& receive = *entry;
  engine_.dispose(std::move(receive.message));
  receive.finished = true;
  receive.failure = failure;
  const auto found = lanes_.find(message.lane);
  // An error is delivered out of order, or it could wait for a descriptor that is never taken.
  if (failure || found == lanes_.end()) deliver(receive);
  if (found == lanes_.end()) return;
  Deque<std::shared_ptr<Receive>>& receives = found->second;
  for (; !receives.empty() && receives.front()->finished; receives.pop_front()) deliver(*receives.front());
  if (receives.empty()) {
    lanes_.erase(found);
  } else if (abandoned_ && receive.result.pending()) {
    receive.failure = closed_;
    deliver(receive);
  }
}

void PipeImpl::deliver(Receive& receive) {
  engine_.cancel_timer(receive.deadline);
  receive.result.settle(receive.failure);
}

PipeInfo PipeImpl::info() {
  const Engine::Lock lock(engine_);
  return end_->info();
}

}  // namespace tensorway::detail
