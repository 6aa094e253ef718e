#include <mutex>

#include "tcp/tcp.h"
#include "tensorway/network.h"
#include "tensorway/transports.h"
#include "tls/tls_connection.h"

namespace tensorway::transports {
namespace {

/// TLS 1.3 over TCP, with the configured certificates or none.
class TlsTransport final : public TcpTransport {
 public:
  [[nodiscard]] std::string_view name() const override { return "tls"; }

  [[nodiscard]] Failure diagnose(const Config& config) const override {
    const Failure failure = attempt(ErrorKind::kInvalidArgument, [&] {
      uses_certificates(config) ? load_credentials(config) : generate_credentials();
    });
    return failure ? failure : TcpTransport::diagnose(config);
  }

  [[nodiscard]] std::shared_ptr<const Transport> configured(const Config& config) const override {
    auto transport = std::make_shared<TlsTransport>();
    if (uses_certificates(config)) transport->context_ = load_credentials(config);
    return transport;
  }

 private:
  [[nodiscard]] std::unique_ptr<Connection> wrap(Engine& engine, std::unique_ptr<Connection> socket,
                                                 bool dialling) const override {
    return std::make_unique<TlsConnection>(engine, new_session(), std::move(socket), dialling);
  }

  [[nodiscard]] TlsSession new_session() const {
    const std::lock_guard lock(mutex_);
    const OpenSslScope scope;
    if (!context_) context_ = generate_credentials();
    TlsSession session(SSL_new(context_.get()));
    if (!session) throw Overloaded("cannot start TLS: " + take_openssl_error());
    return session;
  }

  /// Without certificates, `context_` is made for the first connection. A job on one host never has one.
  mutable std::mutex mutex_;
  mutable TlsContext context_;
};

}  // namespace

std::shared_ptr<const Transport> tls() { return std::make_shared<TlsTransport>(); }

}  // namespace tensorway::transports
