#include "striped/stripe.h"

#include <sys/eventfd.h>
#include <sys/ioctl.h>

namespace tensorway::channels {

void Stripe::start(std::shared_ptr<IoThread> thread) {
  if (!thread) {
    connection_->observe(*this);
    return wake();
  }
  connection_->close();
  thread_ = std::move(thread);
  thread_->add(connection_->descriptor(), [self = shared_from_this()] { return self->advance(); });
}

void Stripe::wake() {
  if (thread_) return thread_->wake(connection_->descriptor());
  woken_in_step_ = in_step_;
  if (!in_step_ && !stopped_) connection_->want({.read = true, .write = true});
}

std::size_t Stripe::beat() {
  heartbeat_due_ = true;
  wake();
  return silent_beats_++;
}

bool Stripe::lagging() const {
  int unread = 0;
  return silent_beats_ >= 2 && ioctl(connection_->descriptor(), FIONREAD, &unread) == 0 && unread > 0;
}

void Stripe::stop() {
  retired_ = stopped_ = true;
  connection_->close();
  if (thread_) thread_->remove(connection_->descriptor());
  engine_.dispose(std::move(thread_));
}

void Stripe::on_ready(Readiness /*ready*/) {
  connection_->want({});
  if (std::exchange(in_step_, true)) return;
  engine_.post_step([this, self = shared_from_this()] {
    const bool more = advance();
    const Engine::Lock lock(engine_);
    in_step_ = false;
    const bool output = std::exchange(woken_in_step_, false) || more || !out_.rest.empty();
    if (!stopped_) connection_->want({.read = true, .write = output});
  });
}

bool Stripe::advance() {
  if (stopped_) return false;
  bool more = false;
  const Failure failure = attempt(ErrorKind::kPeerLost, [&] {
    more = send_segment();
    more |= receive_segment();
  });
  if (!failure) return more;
  if (stopped_.exchange(true) || retired_) return false;
  jobs_->report_failure(*failure);
  eventfd_write(doorbell_->get(), 1);
  return false;
}

bool Stripe::send_segment() {
  if (out_.rest.empty()) {
    out_.header = {};
    out_.job = jobs_->claim(out_.header, retired_);
    if (!heartbeat_due_.exchange(false) && !out_.job) return false;
    lay_out(out_);
  }
  if (!copy(out_)) return false;
  if (out_.job) finish_segment(out_);
  return true;
}

bool Stripe::receive_segment() {
  if (!in_.job) {
    if (in_.rest.empty()) lay_out(in_);
    if (!copy(in_)) return false;
    if (in_.header.index == StripeHeader::kHeartbeat) return true;
    in_.job = jobs_->admit(in_.header);
    lay_out(in_);
    in_.rest = in_.rest.subspan(1);
  }
  if (!copy(in_)) return false;
  finish_segment(in_);
  return true;
}

void Stripe::lay_out(Flow& flow) {
  flow.pieces.assign({piece_of(bytes_of(flow.header))});
  if (flow.job) std::ranges::copy(flow.job->segments[flow.header.index], std::back_inserter(flow.pieces));
  flow.rest = flow.pieces;
}

bool Stripe::copy(Flow& flow) {
  while (!flow.rest.empty()) {
    std::size_t moved = 0;
    const bool holds_memory = flow.job && flow.job->try_begin_copy();
    const Failure failure = attempt(ErrorKind::kPeerLost, [&] {
      if (flow.job && !holds_memory) {
        // A segment that has begun must keep its length: the rest is sent as zeros, or read and dropped.
        flow.scratch.resize(StripeHeader::kSegmentBytes);
        for (iovec& piece : std::span(flow.pieces).subspan(1)) piece.iov_base = flow.scratch.data();
      }
      moved = &flow == &out_ ? connection_->write(flow.rest) : connection_->read(flow.rest);
    });
    if (holds_memory) --flow.job->copiers;
    if (failure) failure->raise();
    if (moved == 0) return false;
    if (&flow == &in_) silent_beats_ = 0;
    consume(flow.rest, moved);
  }
  return true;
}

void Stripe::finish_segment(Flow& flow) {
  if (jobs_->count_copied(*std::exchange(flow.job, nullptr))) eventfd_write(doorbell_->get(), 1);
}

}  // namespace tensorway::channels
