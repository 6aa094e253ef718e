#pragma once

#include "tensorway/backend/transport.h"

namespace tensorway::transports {

/// Plain TCP, and the base of the transports that run over it.
class TcpTransport : public Transport {
 public:
  [[nodiscard]] std::string_view name() const override { return "tcp"; }
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }
  [[nodiscard]] Failure diagnose(const Config& config) const override;
  [[nodiscard]] std::unique_ptr<Acceptor> listen(std::string_view address,
                                                 const Config& config) const override;
  [[nodiscard]] std::unique_ptr<Connection> connect(Engine& engine, std::string_view address,
                                                    Load load) const override;

 private:
  /// Adds this transport's own layer to a new TCP connection. Under the lock.
  [[nodiscard]] virtual std::unique_ptr<Connection> wrap(Engine& /*engine*/,
                                                         std::unique_ptr<Connection> socket,
                                                         bool /*dialling*/) const {
    return socket;
  }
};

}  // namespace tensorway::transports
