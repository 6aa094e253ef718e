#include "engine/reactor.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include <algorithm>

namespace tensorway::detail {
namespace {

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

bool Reactor::poll_memory() {
  bool any = false;
  // NOLINTNEXTLINE(modernize-loop-convert): polling may add sources
  for (std::size_t i = 0; i < pollables_.size(); ++i)
    any |= pollables_[i] != nullptr && pollables_[i]->poll();
  if (any) armed_ = false;
  return any;
}

bool Reactor::poll_hot() {
  if (hot_watches_ == 0) return poll_memory();
  return poll_all();
}

bool Reactor::poll_all() {
  saw_event_ = false;
  run_loop();
  return poll_memory() || saw_event_;
}

void Reactor::flush() {
  if (changed_) run_loop();
}

void Reactor::mute() {
  hand_sockets_to_sleeper(hot_watches_ == 0);
  if (disarmed_) return;
  for (Pollable* source : pollables_) {
    if (source != nullptr) source->disarm();
  }
  armed_ = false;
  disarmed_ = true;
}

bool Reactor::unmute() {
  hand_sockets_to_sleeper(true);
  if (armed_) return true;
  disarmed_ = false;
  armed_ = std::all_of(pollables_.begin(), pollables_.end(),
                       [](Pollable* source) { return source == nullptr || source->arm(); });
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
  const auto gap = std::find(pollables_.begin(), pollables_.end(), nullptr);
  if (gap == pollables_.end()) {
    pollables_.push_back(&source);
  } else {
    *gap = &source;
  }
  armed_ = false;
}

void Reactor::remove(Pollable& source) {
  std::replace(pollables_.begin(), pollables_.end(), &source, static_cast<Pollable*>(nullptr));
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
