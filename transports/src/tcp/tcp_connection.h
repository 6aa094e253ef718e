#pragma once

#include <string>
#include <vector>

#include "tensorway/backend/process.h"
#include "tensorway/backend/transport.h"

namespace tensorway::transports {

/// libuv says when the socket is ready, and the caller moves the bytes itself. That way a send is one system
/// call on the sender's own thread, raises no SIGPIPE, and may run outside the progress lock.
class TcpConnection final : public Connection {
 public:
  TcpConnection(Engine& engine, Fd accepted);
  /// Tries each address of `host` in turn.
  TcpConnection(Engine& engine, const std::string& host, int port);

  void want(Readiness events) override;
  std::size_t read(std::span<const iovec> into) override;
  std::size_t write(std::span<const iovec> from) override;
  void close() override;
  [[nodiscard]] std::size_t undelivered() const override;
  [[nodiscard]] std::string peer_address() const override { return peer_; }

 private:
  void adopt(Fd socket);
  void dial_next();
  void on_ready(Readiness ready);
  [[nodiscard]] bool usable() const;

  Engine& engine_;
  std::string peer_;
  Fd socket_;
  std::unique_ptr<FdWatch> watch_;
  Readiness wanted_;

  // Constant once the connection is up, so unlocked readers and writers may look.
  bool connected_ = false;
  bool failed_ = false;
  std::string problem_;

  std::unique_ptr<Resolver> resolver_;
  std::vector<SocketAddress> untried_;
};

}  // namespace tensorway::transports
