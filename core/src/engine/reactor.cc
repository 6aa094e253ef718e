#include "engine/reactor.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>

namespace tensorway::detail {
namespace {

/// How long after an event a source in memory is polled in every round.
constexpr std::chrono::microseconds kLively{200};
/// About ten times what a look at one costs, so that idle peers take a tenth of the polling at most.
constexpr std::chrono::nanoseconds kSweepGapPerQuietSource{100};

bool control(const Fd& epoll, int operation, int fd, bool readable) {
  epoll_event event{.events = readable ? std::uint32_t{EPOLLIN} : 0, .data = {.fd = fd}};
  return epoll_ctl(epoll.get(), operation, fd, &event) == 0;
}

[[noreturn]] void cannot_start(int code) {
  throw Overloaded("cannot start an event loop: " + describe_errno(code));
}

}  // namespace

Reactor::Reactor()
    : outer_(Fd::open([] { return epoll_create1(EPOLL_CLOEXEC); })),
      doorbell_(Fd::open([] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {
  if (!outer_ || !doorbell_ || !control(outer_, EPOLL_CTL_ADD, doorbell_.get(), true)) cannot_start(errno);
  if (const int status = uv_loop_init(&loop_.emplace()); status != 0) cannot_start(-status);
  if (!control(outer_, EPOLL_CTL_ADD, uv_backend_fd(loop()), true)) {
    const int code = errno;
    close();
    cannot_start(code);
  }
}

void Reactor::run_loop() {
  // A callback may change a watch after this round has applied the changes.
  do {
    changed_ = false;
    uv_run(loop(), UV_RUN_NOWAIT);
  } while (changed_);
}

bool Reactor::poll_sockets() {
  saw_event_ = false;
  run_loop();
  return saw_event_;
}

bool Reactor::poll_source(std::size_t index, Clock::time_point now) {
  if (pollables_[index].source == nullptr || !pollables_[index].source->poll()) return false;
  pollables_[index].lively_until = now + kLively;
  armed_ = false;
  return true;
}

bool Reactor::sweep(Clock::time_point now) {
  bool any = false;
  lively_.clear();
  // Polling may add sources.
  for (std::size_t i = 0; i < pollables_.size(); ++i) {
    any |= poll_source(i, now);
    if (now < pollables_[i].lively_until) lively_.push_back(i);
  }
  next_sweep_ = now + kSweepGapPerQuietSource * (pollables_.size() - lively_.size());
  return any;
}

bool Reactor::poll_hot(Clock::time_point now) {
  bool any = hot_watches_ > 0 && poll_sockets();
  if (now >= next_sweep_) return sweep(now) || any;
  // NOLINTNEXTLINE(modernize-loop-convert): adding a source may move the list
  for (std::size_t i = 0; i < lively_.size(); ++i) any |= poll_source(lively_[i], now);
  return any;
}

bool Reactor::poll_all(Clock::time_point now) {
  const bool any = poll_sockets();
  return sweep(now) || any;
}

void Reactor::flush() {
  if (changed_) run_loop();
}

void Reactor::mute() {
  hand_sockets_to_sleeper(hot_watches_ == 0);
  if (disarmed_) return;
  for (const Slot& slot : pollables_) {
    if (slot.source != nullptr) slot.source->disarm();
  }
  armed_ = false;
  disarmed_ = true;
}

bool Reactor::unmute() {
  hand_sockets_to_sleeper(true);
  if (armed_) return true;
  disarmed_ = false;
  armed_ = std::ranges::all_of(pollables_,
                               [](const Slot& slot) { return slot.source == nullptr || slot.source->arm(); });
  return armed_;
}

void Reactor::hand_sockets_to_sleeper(bool handed) {
  if (std::exchange(sleeper_has_sockets_, handed) != handed) {
    control(outer_, EPOLL_CTL_MOD, uv_backend_fd(loop()), handed);
  }
}

void Reactor::sleep(Clock::duration timeout) {
  std::array<epoll_event, 2> events{};
  const auto milliseconds = std::chrono::ceil<std::chrono::milliseconds>(timeout).count();
  const int count =
      epoll_wait(outer_.get(), events.data(), events.size(), std::max(static_cast<int>(milliseconds), 0));
  for (int i = 0; i < count; ++i) {
    eventfd_t ignored = 0;
    if (events[i].data.fd == doorbell_.get()) eventfd_read(doorbell_.get(), &ignored);
  }
}

void Reactor::wake() { eventfd_write(doorbell_.get(), 1); }

void Reactor::add(Pollable& source) {
  const auto gap = std::ranges::find(pollables_, nullptr, &Slot::source);
  (gap == pollables_.end() ? pollables_.emplace_back() : *gap) = {&source};
  lively_.reserve(pollables_.capacity());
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
  outer_ = {};
  doorbell_ = {};
}

}  // namespace tensorway::detail
