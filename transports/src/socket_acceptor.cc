#include "socket_acceptor.h"

#include <sys/eventfd.h>

#include <cerrno>

namespace tensorway::transports {
namespace {

/// A shortage of descriptors that is over sooner only delays new connections.
constexpr Clock::duration kLongestShortage = std::chrono::seconds(1);
constexpr int kMostTurnedAwayAtOnce = 32;

Fd spare_descriptor() {
  return Fd::open([] { return eventfd(0, EFD_CLOEXEC); });
}

Fd accept_from(const Fd& listening) {
  return Fd::open([&] { return accept4(listening.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

}  // namespace

Fd stream_socket(int family) {
  return Fd::open([family] { return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

void SocketAcceptor::start(Engine& engine, Task on_ready) {
  engine_ = &engine;
  spare_ = spare_descriptor();
  watch_ = std::make_unique<FdWatch>(engine, socket_.get(), FdWatch::Heat::kCold,
                                     [on_ready = std::move(on_ready)](Readiness) { on_ready(); });
  pause(false);
}

std::unique_ptr<Connection> SocketAcceptor::accept() {
  Fd accepted = accept_from(socket_);
  const int code = errno;
  if (!accepted && (code == EMFILE || code == ENFILE || code == ENOBUFS || code == ENOMEM)) {
    if (!starved_since_) starved_since_ = Clock::now();
    if (Clock::now() - *starved_since_ >= kLongestShortage) turn_away_waiting();
    throw Overloaded(describe_errno(code));
  }
  if (std::exchange(starved_since_, std::nullopt) && !spare_) spare_ = spare_descriptor();
  // The other errors concern one connection that has already gone.
  return accepted ? wrap_(*engine_, std::move(accepted)) : nullptr;
}

void SocketAcceptor::turn_away_waiting() {
  spare_ = {};
  for (int count = 0; count < kMostTurnedAwayAtOnce && accept_from(socket_); ++count) {
  }
  spare_ = spare_descriptor();
}

void SocketAcceptor::close() {
  watch_.reset();
  socket_ = {};
  spare_ = {};
}

}  // namespace tensorway::transports
