// What two ends get with no set-up.

#include <unistd.h>

#include <fstream>

#include "pipe/fixtures.h"
#include "tensorway/backend/transport.h"
#include "tls/relay.h"

namespace tensorway::test {
namespace {

struct Ends {
  Pipe client;
  Pipe server;

  /// The listening end names its peer after the first connection.
  [[nodiscard]] std::string first_connection() const { return server.info().peer; }
};

Ends join(Context& dialling, Listener& listener, const std::string& url) {
  Pipe client = dialling.connect(url);
  Ends ends{std::move(client), await(listener.accept())};
  cross(ends.client, ends.server, 1 << 20);
  return ends;
}

TEST(Default, OnOneHostEvenTheFirstConnectionIsSharedMemory) {
  Context context = make_context();
  Listener listener = context.listen();
  for (const char* host : {"127.0.0.1", "localhost"}) {
    const Ends ends = join(context, listener, tcp_url(host, port_of(listener.url())));
    EXPECT_THAT(ends.first_connection(), HasSubstr("process " + std::to_string(getpid())));
    EXPECT_EQ(ends.client.info().transport, "shm");
  }
}

TEST(Default, OnOneHostAnEndWithPlainTcpIsUnderstood) {
  const Settings plain{"transports=shm,tcp"};
  EXPECT_EQ(Link(plain, {}).client.info().transport, "shm");
  EXPECT_EQ(Link({}, plain).client.info().transport, "shm");
}

TEST(Default, AProxyOnLoopbackSeesOnlyTls) {
  Context context = make_context();
  Listener listener = context.listen();
  Relay relay(listener.url());
  const Ends ends = join(context, listener, relay.url());
  EXPECT_THAT(ends.first_connection(), HasSubstr("tls://"));
  EXPECT_THAT(relay.seen(), AllOf(testing::StartsWith("\x16\x03"), Not(HasSubstr("TENSORWY"))));
  EXPECT_EQ(ends.client.info().transport, "shm");
}

TEST(Default, AnotherHostOrAListWithOnlyTlsGetsTls) {
  EXPECT_EQ(Link({"host_id=one"}, {"host_id=another"}).client.info().transport, "tls");
  EXPECT_EQ(Link({"transports=tls"}, {}).client.info().transport, "tls");
  EXPECT_EQ(Link({}, {"transports=tls"}).client.info().transport, "tls");
}

TEST(Default, AListenerOfAnotherUserGetsTheProofOnlyInsideTls) {
  constexpr uid_t kOtherUser = 4711;
  const uid_t own = geteuid();
  Context context = make_context({"secret=shared"});
  if (seteuid(kOtherUser) != 0) GTEST_SKIP() << "this process cannot act as another user";
  Listener listener = context.listen();
  ASSERT_EQ(seteuid(own), 0);
  EXPECT_THAT(join(context, listener, listener.url()).first_connection(), HasSubstr("tls://"));
}

/// The shm address at which the listener of `url` also listens.
std::string alias_of(const std::string& url) {
  const std::string_view prefix = "@tensorway/";
  std::ifstream sockets("/proc/net/unix");
  for (std::string word; sockets >> word;) {
    if (word.starts_with(prefix) && word.ends_with("/127.0.0.1/" + std::to_string(port_of(url))))
      return word.substr(prefix.size());
  }
  throw std::runtime_error(url + " has no alias");
}

TEST(Default, AnAliasThatHangsUpGivesWayToThePort) {
  Context dialling = make_context();
  Listener first = dialling.listen();
  const std::string url = first.url();
  const std::string alias = alias_of(url);
  first.close();

  Context without_alias = make_context({"transports=tls,shm"});
  Listener listener = without_alias.listen(url);
  auto never_accepts = dialling.registry().transport("shm").listen(alias, dialling.config());
  Pipe client = dialling.connect(url);
  never_accepts.reset();
  Pipe server = await(listener.accept());
  cross(client, server, 1 << 20);
  EXPECT_THAT(server.info().peer, HasSubstr("tls://"));
}

TEST(Default, APortStaysBoundForAsLongAsItsAliasIsInUse) {
  Link link;
  link.listener.close();
  EXPECT_THAT([&] { (void)link.client_context.listen(link.listener.url()); },
              ThrowsMessage<InvalidArgument>(HasSubstr("in use")));
  cross(link.client, link.server, kLarge);
  link.server_context.close();
  Listener successor = link.client_context.listen(link.listener.url());
  EXPECT_THAT(join(link.client_context, successor, successor.url()).first_connection(), HasSubstr("process"));
}

}  // namespace
}  // namespace tensorway::test
