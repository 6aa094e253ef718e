#include "pump.h"

#include <thread>

#include "tensorway/backend/offload.h"

namespace tensorway::ucx {
namespace {

using namespace std::chrono_literals;

/// The peer may need this very core.
constexpr Clock::duration kYieldAfter = 30us;
/// A yield that takes longer went to a thread that computes, which only a sleeper can preempt.
constexpr Clock::duration kLostTimeSlice = 1ms;
constexpr Clock::duration kAbstinence = 20ms;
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

void Pump::offload(Task work, Task on_success) {
  state_ = State::kBusy;
  run_blocking(engine_, std::move(work),
               [self = shared_from_this(), on_success = std::move(on_success)](Failure failure) {
                 self->state_ = State::kIdle;
                 if (self->closed_) return self->shut_down();
                 if (!failure) failure = attempt(ErrorKind::kPeerLost, on_success);
                 if (failure) self->fail(*failure);
               });
}

void Pump::open(std::function<std::unique_ptr<Worker>()> make, Callback<void(Bytes)> on_open) {
  offload([this, make = std::move(make)] { worker_ = make(); },
          [this, on_open = std::move(on_open)] { on_open(worker_->address()); });
}

void Pump::connect(std::vector<std::byte> peer_address, Task on_connected) {
  offload([this, address = std::move(peer_address)] { worker_->connect(address); },
          [this, on_connected = std::move(on_connected)] {
            watch_.emplace(engine_, worker_->descriptor(), FdWatch::Heat::kCold,
                           [this](Readiness) { wake(); });
            add_pollable(engine_, *this);
            engine_.log(LogLevel::kInfo, "channel ucx reaches a peer over " + describe(worker_->lanes()));
            on_connected();
          });
}

void Pump::post(Message message) {
  queued_.push_back(std::move(message));
  ++messages_;
  wake();
}

void Pump::hold() { ++holds_; }

void Pump::release() {
  if (--holds_ == 0 && messages_ == 0 && state_ == State::kDue && !closed_) enter(State::kIdle);
}

void Pump::wake() {
  if (state_ != State::kBusy) enter(State::kDue);
}

void Pump::enter(State state) {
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

// A step is queued only by a thread that polls, and so is about to run it. Any other would wake a second one.
bool Pump::poll() {
  if (state_ != State::kDue) return false;
  state_ = State::kBusy;
  taken_.splice(taken_.end(), queued_);
  engine_.post_step([self = shared_from_this(), wanted = holds_ + messages_ > 0] { self->turn(wanted); });
  return true;
}

void Pump::turn(bool wanted) {
  Messages ended;
  bool moved = false;
  State next = State::kDue;
  const Failure failure = attempt(ErrorKind::kPeerLost, [&] { next = work(wanted, ended, moved); });

  const Engine::Lock lock(engine_);
  messages_ -= ended.size();
  if (moved) ++fruitful_turns_;
  end_all(ended);
  state_ = State::kIdle;
  if (closed_) return shut_down();
  if (failure) return fail(*failure);
  if (!queued_.empty()) return enter(State::kDue);
  enter(next == State::kDue && wanted && holds_ + messages_ == 0 ? State::kIdle : next);
}

Pump::State Pump::work(bool wanted, Messages& ended, bool& moved) {
  moved = worker_->advance(taken_, ended);
  const Clock::time_point now = Clock::now();
  if (moved) {
    last_moved_ = now;
    refusals_ = 0;
    return State::kDue;
  }
  if (!wanted || now - last_moved_ >= spin_ || now < no_spin_until_) {
    refusals_ = worker_->arm() ? 0 : std::min(refusals_ + 1, kMostRefusals);
    if (refusals_ == 0) return State::kArmed;
    return refusals_ < kMostRefusals ? State::kDue : State::kNapping;
  }
  if (now - last_moved_ > kYieldAfter) {
    std::this_thread::yield();
    if (const Clock::time_point back = Clock::now(); back - now > kLostTimeSlice)
      no_spin_until_ = back + kAbstinence;
  }
  return State::kDue;
}

void Pump::fail(const Error& reason) {
  if (closed_) return;
  const Callback<void(const Error&)> report = std::move(on_broken_);
  close();
  report(reason);
}

void Pump::close() {
  if (std::exchange(closed_, true)) return;
  engine_.cancel_timer(timer_);
  remove_pollable(engine_, *this);
  watch_.reset();
  if (state_ != State::kBusy) shut_down();
}

void Pump::shut_down() {
  state_ = State::kBusy;
  run_blocking(
      engine_,
      [self = shared_from_this()] {
        if (const auto worker = std::move(self->worker_))
          self->taken_.splice(self->taken_.end(), worker->close());
      },
      [self = shared_from_this(), left = Messages()](const Failure&) mutable {
        left.splice(left.end(), self->taken_);
        left.splice(left.end(), self->queued_);
        end_all(left);
      });
}

}  // namespace tensorway::ucx
