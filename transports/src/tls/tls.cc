#include <algorithm>

#include "tcp/tcp.h"
#include "tensorway/transports.h"
#include "tls/tls_connection.h"

namespace tensorway::transports {
namespace {

/// TLS 1.3 over TCP, with a certificate at each end.
class TlsTransport final : public TcpTransport {
 public:
  [[nodiscard]] std::string_view name() const override { return "tls"; }

  [[nodiscard]] Failure diagnose(const Config& config) const override {
    const Failure failure = attempt(ErrorKind::kInvalidArgument, [&] { const Credentials checked(config); });
    return failure ? failure : TcpTransport::diagnose(config);
  }

  [[nodiscard]] std::shared_ptr<const Transport> configured(const Config& config) const override {
    auto transport = std::make_shared<TlsTransport>();
    if (std::ranges::count(config.transports, name()) > 0) transport->credentials_.emplace(config);
    return transport;
  }

 private:
  [[nodiscard]] std::unique_ptr<Connection> wrap(Engine& engine, std::unique_ptr<Connection> socket,
                                                 bool dialling) const override {
    if (!credentials_) throw InvalidArgument("tls is not among the configured transports");
    return std::make_unique<TlsConnection>(engine, credentials_->new_session(), std::move(socket), dialling);
  }

  /// Empty unless a context has tls among its transports.
  std::optional<Credentials> credentials_;
};

}  // namespace

std::shared_ptr<const Transport> tls() { return std::make_shared<TlsTransport>(); }

}  // namespace tensorway::transports
