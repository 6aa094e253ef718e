#pragma once

#include <string>

#include "tensorway/backend/process.h"
#include "tensorway/backend/transport.h"

namespace tensorway::transports {

/// A non-blocking stream socket; empty, with `errno` set, if there is none to be had.
Fd stream_socket(int family);

/// Accepts on a socket that already listens. Owned by the progress lock.
class SocketAcceptor final : public Acceptor {
 public:
  using Wrap = std::unique_ptr<Connection> (*)(Engine& engine, Fd accepted);

  SocketAcceptor(Fd socket, std::string address, Wrap wrap)
      : socket_(std::move(socket)), address_(std::move(address)), wrap_(wrap) {}

  [[nodiscard]] std::string address() const override { return address_; }
  void start(Engine& engine, Task on_ready) override;
  void pause(bool paused) override { watch_->want({.read = !paused}); }
  std::unique_ptr<Connection> accept() override;
  void close() override;

 private:
  /// Closes waiting connections, so that their diallers do not wait out their time-outs.
  void turn_away_waiting();

  Fd socket_;
  /// Given up for a moment to accept a connection that is to be closed.
  Fd spare_;
  /// Since when there has been no descriptor to accept with.
  std::optional<Clock::time_point> starved_since_;
  const std::string address_;
  const Wrap wrap_;
  Engine* engine_ = nullptr;
  std::unique_ptr<FdWatch> watch_;
};

}  // namespace tensorway::transports
