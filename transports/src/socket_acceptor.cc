#include "socket_acceptor.h"

#include <sys/eventfd.h>

namespace tensorway::transports {
namespace {

/// After this long without a free descriptor, waiting connections are closed. Until then they only wait.
constexpr Clock::duration kMaxDescriptorShortage = std::chrono::seconds(1);
constexpr int kMaxRejectedAtOnce = 32;

Fd spare_descriptor() {
  return Fd::open([] { return eventfd(0, EFD_CLOEXEC); });
}

Fd accept_from(const Fd& listening) {
  return Fd::open([&] { return accept4(listening.get(), nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC); });
}

/// Owned by the progress lock.
class SocketAcceptor final : public Acceptor {
 public:
  SocketAcceptor(Fd socket, std::string address, MakeConnection make_connection)
      : socket_(std::move(socket)),
        address_(std::move(address)),
        make_connection_(std::move(make_connection)) {}

  [[nodiscard]] std::string address() const override { return address_; }
  void pause(bool paused) override { watch_->want({.read = !paused}); }

  void start(Engine& engine, Task on_ready) override {
    engine_ = &engine;
    spare_ = spare_descriptor();
    watch_ = std::make_unique<FdWatch>(engine, socket_.get(), FdWatch::Heat::kCold,
                                       [on_ready = std::move(on_ready)](Readiness) { on_ready(); });
    pause(false);
  }

  std::unique_ptr<Connection> accept() override {
    Fd accepted = accept_from(socket_);
    const int code = errno;
    if (!accepted && (code == EMFILE || code == ENFILE || code == ENOBUFS || code == ENOMEM)) {
      if (!shortage_began_) shortage_began_ = Clock::now();
      if (Clock::now() - *shortage_began_ >= kMaxDescriptorShortage) reject_waiting();
      throw Overloaded(describe_errno(code));
    }
    if (std::exchange(shortage_began_, std::nullopt) && !spare_) spare_ = spare_descriptor();
    // The other errors concern one connection that has already gone.
    return accepted ? make_connection_(*engine_, std::move(accepted)) : nullptr;
  }

  void close() override {
    watch_.reset();
    socket_ = {};
    spare_ = {};
  }

 private:
  /// Closes waiting connections, so that their diallers fail now and not at their time-outs.
  void reject_waiting() {
    spare_ = {};
    for (int count = 0; count < kMaxRejectedAtOnce && accept_from(socket_);) ++count;
    spare_ = spare_descriptor();
  }

  Fd socket_;
  /// Reserves one descriptor for `reject_waiting`.
  Fd spare_;
  std::optional<Clock::time_point> shortage_began_;
  const std::string address_;
  const MakeConnection make_connection_;
  Engine* engine_ = nullptr;
  std::unique_ptr<FdWatch> watch_;
};

}  // namespace

Fd stream_socket(int family) {
  return Fd::open([family] { return socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0); });
}

Fd listening_socket(const SocketAddress& address) {
  Fd socket = stream_socket(address.storage.ss_family);
  const int on = 1;
  const bool listens = socket && setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
                       bind(socket.get(), address.get(), address.size) == 0 &&
                       listen(socket.get(), SOMAXCONN) == 0;
  return listens ? std::move(socket) : Fd();
}

std::unique_ptr<Acceptor> make_acceptor(Fd listening, std::string address, MakeConnection make_connection) {
  return std::make_unique<SocketAcceptor>(std::move(listening), std::move(address),
                                          std::move(make_connection));
}

}  // namespace tensorway::transports
