#include "engine/reactor.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/timerfd.h>

#include <algorithm>

namespace tensorway::detail {
namespace {

/// How long after an event a source in memory is polled in every round.
constexpr std::chrono::microseconds kActiveFor{200};
/// About ten times what polling one source costs, so that idle peers take a tenth of the polling at most.
constexpr std::chrono::nanoseconds kSweepGapPerQuietSource{100};
/// How long the other sockets go unwatched while one is read directly.
constexpr std::chrono::microseconds kEpollGap{4};

bool control(const Fd& epoll, int operation, int fd, std::uint32_t events) {
  epoll_event event{.events = events, .data = {.fd = fd}};
  return epoll_ctl(epoll.get(), operation, fd, &event) == 0;
}

[[noreturn]] void cannot_start(int code) {
  throw Overloaded("cannot start an event loop: " + describe_errno(code));
}

Fd open_or_throw(const std::function<int()>& make) {
  Fd fd = Fd::open(make);
  if (!fd) cannot_start(errno);
  return fd;
}

int make_eventfd() { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); }

}  // namespace

Reactor::Reactor()
    : outer_(open_or_throw([] { return epoll_create1(EPOLL_CLOEXEC); })),
      worker_doorbell_(open_or_throw(make_eventfd)),
      waiter_doorbell_(open_or_throw(make_eventfd)),
      alarm_(open_or_throw([] { return timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC); })) {
  if (const int status = uv_loop_init(&loop_.emplace()); status != 0) cannot_start(-status);
  // Edge-triggered, so that each event wakes one worker and nothing has to be read.
  if (!control(outer_, EPOLL_CTL_ADD, worker_doorbell_.get(), EPOLLIN | EPOLLET) ||
      !control(outer_, EPOLL_CTL_ADD, alarm_.get(), EPOLLIN | EPOLLET) ||
      !control(outer_, EPOLL_CTL_ADD, uv_backend_fd(loop()), 0)) {
    const int code = errno;
    close();
    cannot_start(code);
  }
}

bool Reactor::poll_sockets() {
  saw_event_ = false;
  // A callback may change a watch after this round has applied the changes.
  do {
    changed_ = false;
    uv_run(loop(), UV_RUN_NOWAIT);
  } while (changed_);
  return saw_event_;
}

bool Reactor::poll_hot_sockets(Clock::time_point now) {
  if (last_reader_ != nullptr && last_reader_ == previous_reader_ && now < next_epoll_)
    return last_reader_->try_read();
  next_epoll_ = now + kEpollGap;
  return poll_sockets();
}

bool Reactor::poll_source(std::size_t index, Clock::time_point now) {
  if (pollables_[index].source == nullptr || !pollables_[index].source->poll()) return false;
  pollables_[index].active_until = now + kActiveFor;
  armed_ = false;
  return true;
}

bool Reactor::sweep(Clock::time_point now) {
  bool any = false;
  active_.clear();
  // Polling may add sources.
  for (std::size_t i = 0; i < pollables_.size(); ++i) {
    any |= poll_source(i, now);
    if (now < pollables_[i].active_until) active_.push_back(i);
  }
  next_sweep_ = now + kSweepGapPerQuietSource * (pollables_.size() - active_.size());
  return any;
}

bool Reactor::poll_hot(Clock::time_point now) {
  bool any = hot_watches_ > 0 && poll_hot_sockets(now);
  if (now >= next_sweep_) return sweep(now) || any;
  // NOLINTNEXTLINE(modernize-loop-convert): adding a source may move the list
  for (std::size_t i = 0; i < active_.size(); ++i) any |= poll_source(active_[i], now);
  return any;
}

bool Reactor::poll_all(Clock::time_point now) {
  const bool any = poll_sockets();
  return sweep(now) || any;
}

void Reactor::flush() {
  if (changed_) poll_sockets();
}

Engine::TimerId Reactor::start_timer(Clock::time_point when, Task action) {
  return timers_.emplace_hint(timers_.end(), Engine::TimerId{when, ++last_timer_}, std::move(action))->first;
}

void Reactor::cancel_timer(Engine::TimerId& timer) {
  if (timer.serial != 0) timers_.erase(std::exchange(timer, {}));
}

bool Reactor::arm(const Wakeups& wanted) {
  const Clock::time_point alarm =
      timers_.empty() ? wanted.alarm : std::min(wanted.alarm, timers_.begin()->first.when);
  if (alarm < alarm_at_) {
    alarm_at_ = alarm;
    // A time of zero or less would not arm the timer.
    const itimerspec once{{}, to_timespec(std::max(alarm.time_since_epoch(), Clock::duration(1)))};
    timerfd_settime(alarm_.get(), TFD_TIMER_ABSTIME, &once, nullptr);
  }

  // A poller looks at the sockets only if one is hot. One-shot, so that traffic wakes one worker.
  const bool to_workers = !wanted.waiter_listens && (!wanted.mute || hot_watches_ == 0);
  if (std::exchange(workers_have_sockets_, to_workers) != to_workers)
    control(outer_, EPOLL_CTL_MOD, uv_backend_fd(loop()), to_workers ? EPOLLIN | EPOLLONESHOT : 0);

  if (!wanted.mute) return arm_pollables();
  disarm_pollables();
  return true;
}

bool Reactor::arm_pollables() {
  if (armed_) return true;
  disarmed_ = false;
  armed_ = std::ranges::all_of(pollables_,
                               [](const Slot& slot) { return slot.source == nullptr || slot.source->arm(); });
  return armed_;
}

void Reactor::disarm_pollables() {
  if (std::exchange(disarmed_, true)) return;
  armed_ = false;
  for (const Slot& slot : pollables_) {
    if (slot.source != nullptr) slot.source->disarm();
  }
}

bool Reactor::sleep_as_worker() const {
  std::array<epoll_event, 3> events{};
  const int count = epoll_wait(outer_.get(), events.data(), events.size(), -1);
  return std::any_of(events.begin(), events.begin() + std::max(count, 0),
                     [this](const epoll_event& event) { return event.data.fd == uv_backend_fd(&*loop_); });
}

void Reactor::run_timers(Clock::time_point now) {
  if (now >= alarm_at_) alarm_at_ = Clock::time_point::max();
  while (!timers_.empty() && timers_.begin()->first.when <= now) timers_.extract(timers_.begin()).mapped()();
}

void Reactor::wake_worker() const { eventfd_write(worker_doorbell_.get(), 1); }

void Reactor::sleep_as_waiter(Clock::time_point until) const {
  std::array watched{pollfd{waiter_doorbell_.get(), POLLIN, 0}, pollfd{uv_backend_fd(&*loop_), POLLIN, 0}};
  const timespec limit = to_timespec(std::max(until - Clock::now(), Clock::duration::zero()));
  ppoll(watched.data(), watched.size(), &limit, nullptr);
  eventfd_t rings = 0;
  if (watched[0].revents != 0) eventfd_read(waiter_doorbell_.get(), &rings);
}

void Reactor::wake_waiter() const { eventfd_write(waiter_doorbell_.get(), 1); }

void Reactor::add(Pollable& source) {
  const auto gap = std::ranges::find(pollables_, nullptr, &Slot::source);
  (gap == pollables_.end() ? pollables_.emplace_back() : *gap) = {&source};
  active_.reserve(pollables_.capacity());
  armed_ = false;
}

void Reactor::remove(Pollable& source) {
  if (const auto slot = std::ranges::find(pollables_, &source, &Slot::source); slot != pollables_.end())
    *slot = {};
}

void Reactor::close() {
  if (!loop_) return;
  // Ends once the closed handles are freed and any name look-up, which cannot be cancelled, has returned.
  uv_run(loop(), UV_RUN_DEFAULT);
  uv_loop_close(loop());
  loop_.reset();
  for (Fd* fd : {&outer_, &worker_doorbell_, &waiter_doorbell_, &alarm_}) *fd = {};
}

}  // namespace tensorway::detail
