#include "pipe/inbox.h"

#include "tensorway/detail/landing.h"

namespace tensorway::detail {

Inbox::Inbox(std::shared_ptr<ContextCore> context, Callback<void(Inbox&, bool)> on_set_up)
    : context_(std::move(context)),
      engine_(context_->engine()),
      on_set_up_(std::move(on_set_up)),
      connecting_(engine_),
      connected_(connecting_.future()),
      waiting_(engine_) {}

void Inbox::on_open(PipeEnd& /*pipe*/) {
  connecting_.succeed();
  if (on_set_up_) on_set_up_(*this, true);
}

void Inbox::on_message(PipeEnd& /*pipe*/, std::shared_ptr<Incoming> message) {
  if (message->lane != kNoLane)
    turns_[message.get()] = lanes_[message->lane].emplace_back(make_pooled<Turn>());
  if (waiting_.empty()) return arrived_.push_back(std::move(message));
  waiting_.take_first().succeed(Descriptor(shared_from_this(), std::move(message)));
}

void Inbox::on_closed(PipeEnd& /*pipe*/, const Error& reason) {
  closed_ = reason;
  if (connecting_.pending() && on_set_up_) on_set_up_(*this, false);
  connecting_.fail(reason);
  waiting_.fail_all(reason);
  if (context_->closed()) return abandon(reason);
  if (!lanes_.empty()) context_->remind_at_close(weak_from_this());
}

void Inbox::close_locked() {
  const Closed reason("the pipe was closed");
  end_->close(reason);
  abandon(reason);
}

// After the peer's end, what had arrived can still be received, and in order. After our own, it cannot.
void Inbox::abandon(const Error& reason) {
  closed_ = reason;
  abandoned_ = true;
  for (const auto& message : arrived_) turns_.erase(message.get());
  arrived_.clear();
  for (const auto& [lane, turns] : lanes_) {
    for (const auto& turn : turns) {
      engine_.cancel_timer(turn->deadline);
      turn->result.fail(reason);
    }
  }
}

Operation<void> Inbox::send(Envelope envelope, SendOptions options) {
  envelope.check();
  envelope.check_limits(context_->config());
  envelope.marks = context_->mark_streams(envelope.buffers);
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

Future<Descriptor> Inbox::next(Timeout timeout) {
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

Operation<void> Inbox::receive(Descriptor& descriptor, std::span<const Buffer> targets, Timeout timeout) {
  engine_.refuse_if_inherited();
  if (descriptor.inbox_.get() != this)
    throw InvalidArgument("the descriptor was used already, or is another pipe's");
  if (const Failure failure = misfit(descriptor.buffers(), targets)) failure->raise();
  const std::shared_ptr<Marks> marks = context_->mark_streams(targets);
  descriptor.inbox_.reset();
  const std::shared_ptr<Incoming> message = std::move(descriptor.incoming_);
  message->copy_inline(targets);

  const Engine::Lock lock(engine_);
  end_->return_credit(*message);
  if (message->bulk_bytes == 0 && message->lane == kNoLane) return {context_->ready(), context_->ready()};

  const std::shared_ptr<Turn> turn = take_turn(*message);
  turn->result = Promise<void>(engine_);
  Future<void> result = turn->result.future();
  if (timeout) {
    turn->deadline = engine_.start_timer(*timeout, [this, &turn = *turn] {
      turn.result.fail(TimedOut("timed out receiving from " + end_->info().peer));
    });
  }
  const auto place = receiving_.emplace(receiving_.end(), result, message);
  auto on_result = [self = shared_from_this(), turn, place,
                    lane = message->lane](const Failure& failure) mutable {
    self->receiving_.erase(place);
    self->finish(lane, *turn, failure);
    Engine& engine = self->engine_;
    engine.dispose(std::move(self));
  };
  return {std::move(result), end_->receive(message, targets, marks, std::move(on_result))};
}

void Inbox::stop_receiving(const Future<void>& result) {
  const Engine::Lock lock(engine_);
  const auto found = std::ranges::find_if(
      receiving_, [&](const auto& entry) { return FutureAccess::same(entry.first, result); });
  if (found != receiving_.end())
    end_->stop_receiving(std::shared_ptr(found->second), Cancelled("the receive was given up"));
}

void Inbox::discard(const std::shared_ptr<Incoming>& message) {
  const Engine::Lock lock(engine_);
  end_->return_credit(*message);
  end_->discard(message);
  if (message->lane != kNoLane) finish(message->lane, *take_turn(*message), std::nullopt);
}

std::shared_ptr<Inbox::Turn> Inbox::take_turn(const Incoming& message) {
  auto node = turns_.extract(&message);
  return node.empty() ? make_pooled<Turn>() : std::move(node.mapped());
}

void Inbox::finish(Lane lane, Turn& turn, const Failure& failure) {
  turn.over = true;
  turn.failure = failure;
  const auto found = lanes_.find(lane);
  // An error has no order to keep, and must not wait for a descriptor that is never taken.
  if (failure || found == lanes_.end()) deliver(turn);
  if (found == lanes_.end()) return;
  Deque<std::shared_ptr<Turn>>& turns = found->second;
  for (; !turns.empty() && turns.front()->over; turns.pop_front()) deliver(*turns.front());
  if (turns.empty()) {
    lanes_.erase(found);
  } else if (abandoned_ && turn.result.pending()) {
    turn.failure = closed_;
    deliver(turn);
  }
}

void Inbox::deliver(Turn& turn) {
  engine_.cancel_timer(turn.deadline);
  turn.result.settle(turn.failure);
}

PipeInfo Inbox::info() {
  const Engine::Lock lock(engine_);
  return end_->info();
}

}  // namespace tensorway::detail
