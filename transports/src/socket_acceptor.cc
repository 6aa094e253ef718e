#include "socket_acceptor.h"

#include <cerrno>

namespace tensorway::transports {

Fd stream_socket(int family) {
  return Fd::open([family] { return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

void SocketAcceptor::start(Engine& engine, Task on_ready) {
  engine_ = &engine;
  watch_ = std::make_unique<FdWatch>(engine, socket_.get(), FdWatch::Heat::kCold,
                                     [on_ready = std::move(on_ready)](Readiness) { on_ready(); });
  pause(false);
}

std::unique_ptr<Connection> SocketAcceptor::accept() {
  Fd accepted =
      Fd::open([this] { return accept4(socket_.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
  if (accepted) return wrap_(*engine_, std::move(accepted));
  const int code = errno;
  if (code == EMFILE || code == ENFILE || code == ENOBUFS || code == ENOMEM)
    throw Overloaded(describe_errno(code));
  return nullptr;  // The others concern one connection that has already gone.
}

void SocketAcceptor::close() {
  watch_.reset();
  socket_ = {};
}

}  // namespace tensorway::transports
