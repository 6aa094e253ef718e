// Who gets a tls connection, and what the others are told.

#include <netinet/in.h>
#include <openssl/ssl.h>
#include <unistd.h>

#include "pipe/fixtures.h"
#include "pipe/sockets.h"
#include "tensorway/backend/transport.h"
#include "tls/certificates.h"

namespace tensorway::test {
namespace {

auto refused_for(const std::string& cause) { return AllOf(is("InvalidArgument"), HasSubstr(cause)); }

/// Blocking TLS, which checks nothing.
class RawTls {
 public:
  explicit RawTls(const Socket& socket, const Authority::Identity& identity = {}) {
    SSL_set_fd(session_.get(), socket.descriptor());
    if (identity.key.empty()) return;
    EXPECT_EQ(SSL_use_certificate_file(session_.get(), identity.certificate.c_str(), SSL_FILETYPE_PEM), 1);
    EXPECT_EQ(SSL_use_PrivateKey_file(session_.get(), identity.key.c_str(), SSL_FILETYPE_PEM), 1);
  }

  [[nodiscard]] SSL* get() const { return session_.get(); }

  void pass_on(int count, const RawTls& to) const {
    for (char byte = 0; count > 0; --count) {
      ASSERT_EQ(SSL_read(get(), &byte, 1), 1);
      ASSERT_EQ(SSL_write(to.get(), &byte, 1), 1);
    }
  }

  /// Gives less if the stream ends.
  [[nodiscard]] std::string read(std::size_t count) const {
    std::string bytes;
    for (char byte = 0; bytes.size() < count && SSL_read(get(), &byte, 1) == 1;) bytes += byte;
    return bytes;
  }

 private:
  const std::shared_ptr<SSL_CTX> context_{SSL_CTX_new(TLS_method()), SSL_CTX_free};
  const std::shared_ptr<SSL> session_{SSL_new(context_.get()), SSL_free};
};

class Trust : public testing::Test {
 protected:
  static std::string dial(const Settings& settings, const std::string& url) {
    Context context = make_context(settings);
    const Pipe pipe = context.connect(url);
    return ending(pipe.connected());
  }

  Authority authority_;
  Context server_ = make_context(authority_.settings({"log=off"}));
  Listener listener_ = server_.listen();
};

TEST_F(Trust, UnusableFilesAreNamedByTheContextAndTheDiagnosis) {
  const auto [certificate, key] = authority_.issue();
  const auto identity = [](const Authority::Identity& files) {
    return Settings{"tls_certificate=" + files.certificate, "tls_key=" + files.key};
  };
  const std::vector<std::pair<Settings, std::string>> cases{
      {{"tls_certificate="}, "tls_certificate is not set"},
      {{"tls_key="}, "tls_key is not set"},
      {{"tls_ca="}, "tls_ca is not set"},
      {{"tls_key=" + key + ".gone"}, "tls_key \"" + key + ".gone\" cannot be read: No such file"},
      {{"tls_ca=/"}, "tls_ca \"/\" cannot be read: Is a directory"},
      {{"tls_certificate=" + key}, "tls_certificate \"" + key + "\" holds no usable PEM certificate"},
      {{"tls_ca=" + key}, "tls_ca \"" + key + "\" holds no usable PEM certificate"},
      {{"tls_key=" + certificate}, "holds no PEM private key"},
      {{"tls_key=" + key}, "does not match tls_certificate"},
      {identity(authority_.issue({}, "passphrase")), "is encrypted"},
      {identity(authority_.issue({-2, -1})), "expired on 2"},
      {identity(authority_.issue({1, 2})), "is not valid before 2"},
  };
  const Registry registry = builtin_registry();
  for (const auto& [wrong, cause] : cases) {
    const Settings settings = authority_.settings(wrong);
    EXPECT_THAT([&] { make_context(settings); }, ThrowsMessage<InvalidArgument>(HasSubstr(cause)));
    EXPECT_THAT(describe(registry.transport("tls").diagnose(make_config(settings))), refused_for(cause));
  }
  EXPECT_EQ(describe(registry.transport("tls").diagnose(make_config(authority_.settings()))), "ok");
}

TEST_F(Trust, EachEndChecksTheOthersCertificate) {
  Authority other;
  EXPECT_THAT(dial(authority_.settings({"tls_ca=" + other.file()}), listener_.url()),
              refused_for("its certificate is not trusted"));
  EXPECT_THAT(dial(other.settings({"tls_ca=" + authority_.file()}), listener_.url()),
              refused_for("does not trust this end's certificate: unknown CA"));
  EXPECT_EQ(dial(authority_.settings(), listener_.url()), "ok");
}

TEST_F(Trust, AnExpiredChainIsRefusedByEitherEnd) {
  Authority lapsed({-2, -1});
  Context server = make_context(authority_.settings({"tls_ca=" + lapsed.file(), "log=off"}));
  EXPECT_THAT(dial(lapsed.settings({"tls_ca=" + authority_.file()}), server.listen().url()),
              refused_for("this end's certificate: certificate expired"));
  Context lapsed_server = make_context(lapsed.settings({"log=off"}));
  EXPECT_THAT(dial(lapsed.settings(), lapsed_server.listen().url()),
              refused_for("not trusted: certificate has expired"));
}

TEST_F(Trust, ADiallerWithoutACertificateGetsNoByte) {
  const Socket socket(AF_INET);
  socket.connect(port_of(listener_.url()));
  const RawTls anonymous(socket);
  ASSERT_EQ(SSL_connect(anonymous.get()), 1);
  char byte = 0;
  EXPECT_LE(SSL_read(anonymous.get(), &byte, 1), 0);
}

TEST_F(Trust, ACertificateDoesNotReplaceTheSecret) {
  EXPECT_THAT(dial(authority_.settings({"secret=guess"}), listener_.url()), refused_for("TENSORWAY_SECRET"));
}

/// Ends TLS with certificates of its own, and passes on the handshake that is inside.
void expect_no_way_through_the_middle(Authority& authority, const Settings& settings) {
  Context server = make_context(settings);
  const Listener listener = server.listen();
  const Socket door(AF_INET);
  const int port = door.bind();
  door.listen();
  Context client = make_context(settings);
  const Pipe pipe = client.connect(tcp_url("127.0.0.1", port));

  const Socket near(door, Socket::Accept{});
  const Socket far(AF_INET);
  far.connect(port_of(listener.url()));
  const RawTls to_client(near, authority.issue());
  const RawTls to_server(far, authority.issue());
  ASSERT_EQ(SSL_accept(to_client.get()), 1);
  ASSERT_EQ(SSL_connect(to_server.get()), 1);
  // The confirmation and an opening; an opening and the request; the reply.
  to_server.pass_on(1 + 32, to_client);
  to_client.pass_on(32 + 48, to_server);
  to_server.pass_on(36, to_client);
  EXPECT_THAT(ending(pipe.connected()), refused_for("different secrets"));
}

TEST_F(Trust, TheProofOfTheSecretCannotBePassedOnToAnotherSession) {
  expect_no_way_through_the_middle(authority_, authority_.settings({"log=off"}));
  expect_no_way_through_the_middle(authority_, {"log=off"});
}

TEST_F(Trust, ADiallerWithAWrongProofGetsNoneToTestGuessesAgainst) {
  Context server = make_context({"secret=weak", "log=off"});
  const Listener listener = server.listen();
  const Socket socket(AF_INET);
  socket.connect(port_of(listener.url()));
  const RawTls stranger(socket);
  ASSERT_EQ(SSL_connect(stranger.get()), 1);
  EXPECT_EQ(SSL_version(stranger.get()), TLS1_3_VERSION);
  // The confirmation and an opening, which serves as this end's too.
  const std::string request = stranger.read(1 + 32).substr(1) + std::string(48, '\0');
  ASSERT_EQ(SSL_write(stranger.get(), request.data(), static_cast<int>(request.size())), 80);
  EXPECT_EQ(stranger.read(100), "\2" + std::string(35, '\0'));
}

TEST_F(Trust, CertificatesAreDemandedOnOneHostToo) {
  const Settings with = authority_.settings({"transports=shm,tls", "host_id=", "log=off"});
  Context demanding = make_context(with);
  EXPECT_THAT(dial({}, demanding.listen("tcp://127.0.0.1:0").url()),
              refused_for("does not trust this end's certificate"));
  Context without = make_context({"log=off"});
  EXPECT_THAT(dial(with, without.listen().url()), refused_for("its certificate is not trusted"));
}

TEST_F(Trust, TcpAndTlsTellEachOtherApart) {
  EXPECT_THAT(dial({"transports=tcp"}, "tcp" + listener_.url().substr(3)),
              refused_for("it speaks TLS and this end does not"));
  Context plain = make_context({"transports=tcp", "log=off"});
  const Listener plain_listener = plain.listen();
  EXPECT_THAT(dial({}, plain_listener.url()), refused_for("does not speak TLS"));
  EXPECT_THAT(dial(authority_.settings(), "tls" + plain_listener.url().substr(3)),
              refused_for("does not speak TLS"));
  EXPECT_THAT([&] { (void)plain.connect(listener_.url()); },
              ThrowsMessage<InvalidArgument>(HasSubstr("needs tls in transports")));
}

TEST_F(Trust, TcpIsUsedOnlyIfItIsListedToo) {
  EXPECT_THAT(listener_.url(), testing::StartsWith("tls://127.0.0.1:"));
  EXPECT_EQ(dial(authority_.settings(), "tcp" + listener_.url().substr(3)), "ok");
  Context plain = make_context({"transports=tcp"});
  EXPECT_EQ(dial(authority_.settings({"transports=tls,tcp"}), plain.listen().url()), "ok");

  const auto transport_between = [&](const Settings& dialling, const Settings& listening) {
    const Link link(authority_.settings(dialling), authority_.settings(listening));
    return link.client.info().transport;
  };
  EXPECT_EQ(transport_between({"transports=tcp,tls"}, {}), "tls");
  EXPECT_EQ(transport_between({}, {"transports=tls,tcp"}), "tls");
  EXPECT_EQ(transport_between({"transports=shm,tls"}, {"transports=shm,tls"}), "tls");
  EXPECT_EQ(transport_between({"transports=shm,tls", "host_id="}, {"transports=shm,tls", "host_id="}), "shm");
  EXPECT_EQ(transport_between({"transports=tcp,tls"}, {"transports=tcp,tls"}), "tcp");
}

TEST_F(Trust, FailuresToDialNameTheTlsUrl) {
  const Socket not_listening(AF_INET);
  const std::string port = std::to_string(not_listening.bind());
  for (const std::string& url : {"tls://127.0.0.1:" + port, "tls://localhost:" + port})
    EXPECT_THAT(dial(authority_.settings(), url),
                AllOf(is("PeerLost"), HasSubstr(url), HasSubstr("refused")));
  EXPECT_THAT([&] { (void)server_.connect("tls://127.0.0.1"); },
              ThrowsMessage<InvalidArgument>(HasSubstr("tls://HOST:PORT")));
}

}  // namespace
}  // namespace tensorway::test
