#include "worker_poller.h"

#include <thread>

#include "tensorway/backend/offload.h"

namespace tensorway::ucx {
namespace {

using namespace std::chrono_literals;

/// Spinning without progress for this long, the poller yields, since the peer may need this core.
constexpr Clock::duration kYieldAfter = 30us;
/// A yield that takes longer gave the core to a busy thread, which a sleeping thread would preempt sooner.
constexpr Clock::duration kLostTimeSlice = 1ms;
/// After such a yield, the poller sleeps instead of spinning for this long.
constexpr Clock::duration kNoSpinTime = 20ms;
/// Further off than the engine ever sleeps, so that the timer costs no wake-up.
constexpr Clock::duration kArmIdleAfter = 150ms;
/// An event that is pending explains one refusal to arm, but not so many.
constexpr int kMostRefusals = 8;
constexpr Clock::duration kNap = 1ms;

void end_all(const Messages& messages) {
  for (const Message& message : messages) {
    if (message.done) message.done(message.whole);
  }
}

}  // namespace

WorkerPoller::WorkerPoller(Engine& engine, std::shared_ptr<Worker> worker, Clock::duration spin,
                           Task on_broken)
    : engine_(engine), spin_(spin), on_broken_(std::move(on_broken)), worker_(std::move(worker)) {
  watch_.emplace(engine_, worker_->descriptor(), FdWatch::Heat::kCold, [this](Readiness) { wake(); });
  add_pollable(engine_, *this);
}

void WorkerPoller::post(Message message) {
  queued_.push_back(std::move(message));
  ++messages_;
  wake();
}

void WorkerPoller::release() {
  if (--holds_ == 0 && messages_ == 0 && state_ == State::kDue && !closed_) enter(State::kIdle);
}

void WorkerPoller::wake() {
  if (state_ != State::kBusy) enter(State::kDue);
}

void WorkerPoller::enter(State state) {
  state_ = state;
  watch_->want({.read = state == State::kArmed});
  if (state == State::kDue) return rearm_pollables(engine_);
  if (state == State::kArmed) return engine_.cancel_timer(timer_);
  if (state == State::kNapping) engine_.cancel_timer(timer_);
  if (timer_.serial != 0) return;
  timer_ = engine_.start_timer(state == State::kNapping ? kNap : kArmIdleAfter, [this] {
    timer_ = {};
    wake();
  });
}

// Only a polling thread queues the step, and then runs it itself. Queued by any other, it would wake a
// thread.
bool WorkerPoller::poll() {
  if (state_ != State::kDue) return false;
  state_ = State::kBusy;
  taken_.splice(taken_.end(), queued_);
  engine_.post_step(
      [self = shared_from_this(), keep_spinning = holds_ + messages_ > 0] { self->turn(keep_spinning); });
  return true;
}

void WorkerPoller::turn(bool keep_spinning) {
  Messages ended;
  bool moved = false;
  State next = State::kDue;
  const Failure failure = attempt(ErrorKind::kPeerLost, [&] { next = work(keep_spinning, ended, moved); });

  const Engine::Lock lock(engine_);
  messages_ -= ended.size();
  if (moved) ++progress_;
  end_all(ended);
  state_ = State::kIdle;
  if (closed_) return shut_down();
  if (failure) {
    failure_ = failure;
    close();
    return on_broken_();
  }
  if (!queued_.empty()) return enter(State::kDue);
  enter(next == State::kDue && keep_spinning && holds_ + messages_ == 0 ? State::kIdle : next);
}

WorkerPoller::State WorkerPoller::work(bool keep_spinning, Messages& ended, bool& moved) {
  moved = worker_->advance(taken_, ended);
  const Clock::time_point now = Clock::now();
  if (moved) {
    last_moved_ = now;
    refusals_ = 0;
    return State::kDue;
  }
  if (!keep_spinning || now - last_moved_ >= spin_ || now < no_spin_until_) {
    refusals_ = worker_->arm() ? 0 : std::min(refusals_ + 1, kMostRefusals);
    if (refusals_ == 0) return State::kArmed;
    return refusals_ < kMostRefusals ? State::kDue : State::kNapping;
  }
  if (now - last_moved_ > kYieldAfter) {
    std::this_thread::yield();
    if (const Clock::time_point back = Clock::now(); back - now > kLostTimeSlice)
      no_spin_until_ = back + kNoSpinTime;
  }
  return State::kDue;
}

void WorkerPoller::close() {
  if (std::exchange(closed_, true)) return;
  engine_.cancel_timer(timer_);
  remove_pollable(engine_, *this);
  watch_.reset();
  if (state_ != State::kBusy) shut_down();
}

void WorkerPoller::shut_down() {
  state_ = State::kBusy;
  run_blocking(
      engine_,
      [self = shared_from_this()] {
        if (const auto worker = std::move(self->worker_))
          self->taken_.splice(self->taken_.end(), worker->close());
      },
      [self = shared_from_this(), left = Messages()](const Failure&) mutable {
        // Moved into this callback, which is destroyed outside the lock.
        left.splice(left.end(), self->taken_);
        left.splice(left.end(), self->queued_);
        end_all(left);
      });
}

}  // namespace tensorway::ucx
