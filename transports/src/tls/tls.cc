#include <algorithm>

#include "tcp/tcp.h"
#include "tensorway/transports.h"
#include "tls/tls_connection.h"

namespace tensorway::transports {
namespace {

/// Owned by the progress lock from `start` on.
class TlsAcceptor final : public Acceptor {
 public:
  TlsAcceptor(std::shared_ptr<const Credentials> credentials, std::unique_ptr<Acceptor> sockets)
      : credentials_(std::move(credentials)), sockets_(std::move(sockets)) {}

  [[nodiscard]] std::string address() const override { return sockets_->address(); }
  void pause(bool paused) override { sockets_->pause(paused); }
  void close() override { sockets_->close(); }

  void start(Engine& engine, Task on_ready) override {
    engine_ = &engine;
    sockets_->start(engine, std::move(on_ready));
  }

  std::unique_ptr<Connection> accept() override {
    TlsSession session = credentials_->new_session();
    std::unique_ptr<Connection> socket = sockets_->accept();
    if (!socket) return nullptr;
    return std::make_unique<TlsConnection>(*engine_, std::move(session), std::move(socket), false);
  }

 private:
  const std::shared_ptr<const Credentials> credentials_;
  const std::unique_ptr<Acceptor> sockets_;
  Engine* engine_ = nullptr;
};

/// TLS 1.3 over TCP, with a certificate at each end.
class Tls final : public Transport {
 public:
  Tls() = default;
  explicit Tls(const Config& config) : credentials_(std::make_shared<Credentials>(config)) {}

  [[nodiscard]] std::string_view name() const override { return tcp_->name(); }
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }

  [[nodiscard]] Failure diagnose(const Config& config) const override {
    const Failure failure =
        attempt(ErrorKind::kInvalidArgument, [&] { const Credentials credentials(config); });
    return failure ? failure : tcp_->diagnose(config);
  }

  [[nodiscard]] std::shared_ptr<const Transport> configured(const Config& config) const override {
    return std::ranges::count(config.transports, name()) > 0 ? std::make_shared<Tls>(config)
                                                             : std::make_shared<Tls>();
  }

  [[nodiscard]] std::unique_ptr<Acceptor> listen(std::string_view address,
                                                 const Config& config) const override {
    refuse_unless_configured();
    return std::make_unique<TlsAcceptor>(credentials_, tcp_->listen(address, config));
  }

  [[nodiscard]] std::unique_ptr<Connection> connect(Engine& engine, std::string_view address,
                                                    Load load) const override {
    refuse_unless_configured();
    TlsSession session = credentials_->new_session();
    return std::make_unique<TlsConnection>(engine, std::move(session), tcp_->connect(engine, address, load),
                                           true);
  }

 private:
  void refuse_unless_configured() const {
    if (credentials_) return;
    throw InvalidArgument(
        "a tls:// URL needs tls in transports (TENSORWAY_TRANSPORTS), and tls_certificate, tls_key and "
        "tls_ca");
  }

  const std::shared_ptr<const Transport> tcp_ = tcp_named("tls");
  /// Null unless a context has tls among its transports.
  const std::shared_ptr<const Credentials> credentials_;
};

}  // namespace

std::shared_ptr<const Transport> tls() { return std::make_shared<Tls>(); }

}  // namespace tensorway::transports
