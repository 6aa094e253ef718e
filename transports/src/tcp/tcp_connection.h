#pragma once

#include <string>
#include <vector>

#include "tensorway/backend/process.h"
#include "tensorway/backend/transport.h"

namespace tensorway::transports {

/// libuv says when the socket is ready, and the caller moves the bytes itself. That way a send is one system
/// call on the sender's own thread, raises no SIGPIPE, and may run outside the progress lock. Owned as any
/// `Connection` is.
class TcpConnection final : public Connection {
 public:
  TcpConnection(Engine& engine, Fd accepted);
  /// Tries each address of `host` in turn.
  TcpConnection(Engine& engine, const std::string& host, int port);

  void want(Readiness events) override;
  std::size_t read(std::span<const iovec> into) override;
  std::size_t write(std::span<const iovec> from) override;
  void close() override;
  [[nodiscard]] int descriptor() const override { return socket_.get(); }
  [[nodiscard]] std::size_t undelivered() const override;
  [[nodiscard]] std::string peer_address() const override { return peer_; }

 private:
  void adopt(Fd socket);
  void dial_next();
  void on_ready(Readiness ready);
  /// Throws if dialling has failed.
  [[nodiscard]] bool is_connected() const;

  Engine& engine_;
  std::string peer_;
  Fd socket_;
  std::unique_ptr<FdWatch> watch_;
  Readiness wanted_;

  // Constant once dialling is over, so readers and writers need no lock for them.
  bool connected_ = false;
  bool dial_failed_ = false;
  std::string dial_error_;

  std::unique_ptr<Resolver> resolver_;
  std::vector<SocketAddress> untried_addresses_;
};

}  // namespace tensorway::transports
