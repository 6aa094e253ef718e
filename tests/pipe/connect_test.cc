// Listening, dialling and the handshake.

#include <sys/socket.h>
#include <unistd.h>

#include "pipe/fixtures.h"
#include "pipe/sockets.h"

namespace tensorway::test {
namespace {

void expect_reachable(const std::string& url, const std::string& dialled_host) {
  Context context = make_context({"transports=tcp", "channels=basic"});
  Listener listener = context.listen(url);
  Pipe client =
      context.connect(dialled_host.empty() ? listener.url() : tcp_url(dialled_host, port_of(listener.url())));
  Pipe server = await(listener.accept());
  cross(client, server, 8);
  cross(server, client, kLarge);
}

TEST(Connect, OverIPv4) { expect_reachable("tcp://127.0.0.1:0", ""); }

TEST(Connect, OverIPv6) {
  if (Socket(AF_INET6).bind() == 0) GTEST_SKIP() << "this machine has no IPv6 loopback address";
  expect_reachable("tcp://[::1]:0", "");
}

TEST(Connect, ByHostName) {
  expect_reachable("tcp://localhost:0", "");
  expect_reachable("tcp://localhost:0", "localhost");
}

TEST(Connect, RejectsMalformedUrls) {
  Context context = make_context();
  const Socket reserved(AF_INET);
  const int number = reserved.bind();
  const std::string port = std::to_string(number);
  for (const std::string& url :
       {"127.0.0.1:" + port, "tcp://127.0.0.1:" + port + "x",
        "tcp://127.0.0.1:" + std::to_string(number + 65'536), "tcp://[127.0.0.1:" + port,
        std::string("tcp://127.0.0.1:"), std::string("tcp://127.0.0.1"), std::string("tcp://")}) {
    EXPECT_THAT([&] { (void)context.connect(url); }, ThrowsMessage<InvalidArgument>(HasSubstr(url))) << url;
    EXPECT_THROW((void)context.listen(url), InvalidArgument) << url;
  }
  EXPECT_THROW((void)context.listen(std::string("tcp://127.0.0.1") + '\0' + ".example:0"), InvalidArgument);
  EXPECT_THAT([&] { (void)context.connect("http://127.0.0.1:" + port); },
              ThrowsMessage<InvalidArgument>(AllOf(HasSubstr("http"), HasSubstr("tcp"))));
}

TEST(Connect, RefusalFailsEveryOperationAndNamesThePeer) {
  Context context = make_context();
  const Socket not_listening(AF_INET);
  const std::string url = tcp_url("127.0.0.1", not_listening.bind());
  Pipe pipe = context.connect(url);
  const auto sent = pipe.send({}, Payload({kLarge}).buffers());
  EXPECT_THAT(ending(pipe.connected()), AllOf(is("PeerLost"), HasSubstr(url), HasSubstr("refused")));
  EXPECT_THAT(ending(sent.result), is("PeerLost"));
  EXPECT_EQ(ending(sent.released), "ok");
  EXPECT_THAT(ending(pipe.next()), is("PeerLost"));
}

TEST(Connect, GivesUpOnAServerThatSaysNothing) {
  Context context = make_context({"connect_timeout_s=0.1"});
  const Socket mute(AF_INET);
  const int port = mute.bind();
  mute.listen();
  const Pipe pipe = context.connect(tcp_url("127.0.0.1", port));
  EXPECT_THAT(ending(pipe.connected()), is("PeerLost"));
}

TEST(Connect, NeedsTheSameSecret) {
  const Peer peer({}, {"secret=open sesame"});
  for (const Settings& wrong : {Settings{}, Settings{"secret=open sesame!"}}) {
    Context context = make_context(wrong);
    Pipe pipe = context.connect(peer.url());
    const auto sent = pipe.send(bytes_of("let me in"));
    EXPECT_THAT(ending(pipe.connected()),
                AllOf(is("InvalidArgument"), HasSubstr("secret"), Not(HasSubstr("sesame"))));
    EXPECT_THAT(ending(sent.result), is("InvalidArgument"));
  }
  Context context = make_context({"secret=open sesame"});
  Pipe pipe = context.connect(peer.url());
  echo(pipe, kLarge);
}

TEST(Connect, NeedsTheSameSecretOverSharedMemory) {
  Context server = make_context({"secret=open sesame", "log=off"});
  Listener listener = server.listen("shm://test-" + std::to_string(getpid()));
  Context stranger = make_context({"secret=guess"});
  const Pipe refused = stranger.connect(listener.url());
  EXPECT_THAT(ending(refused.connected()), AllOf(is("InvalidArgument"), HasSubstr("TENSORWAY_SECRET")));
  const Pipe admitted = server.connect(listener.url());
  EXPECT_EQ(ending(admitted.connected()), "ok");
}

TEST(Connect, MovesControlToSharedMemoryUnlessAnEndListsOnlyTcp) {
  const Settings plain{"transports=shm,tcp"};
  const Settings only_tcp{"transports=tcp"};
  for (const auto& [dialling, listening, expected] : std::vector<std::tuple<Settings, Settings, std::string>>{
           {plain, plain, "shm"}, {only_tcp, plain, "tcp"}, {plain, only_tcp, "tcp"}}) {
    const Peer peer({}, listening);
    Context context = make_context(dialling);
    Pipe pipe = context.connect(peer.url());
    echo(pipe, 8);
    EXPECT_EQ(pipe.info().transport, expected);
  }
}

TEST(Connect, FailsWithoutACommonTransport) {
  const Peer peer({}, {"transports=shm"});
  Context context = make_context({"transports=tcp"});
  const Pipe pipe = context.connect(peer.url());
  EXPECT_THAT(ending(pipe.connected()),
              AllOf(is("InvalidArgument"), HasSubstr("transport"), HasSubstr("shm")));
}

TEST(Connect, BothEndsMayDialAtOnce) {
  Context left = make_context();
  Context right = make_context();
  Listener left_door = left.listen();
  Listener right_door = right.listen();
  Pipe rightwards = left.connect(right_door.url());
  Pipe leftwards = right.connect(left_door.url());
  Pipe at_right = await(right_door.accept());
  Pipe at_left = await(left_door.accept());
  cross(rightwards, at_right, kLarge);
  cross(leftwards, at_left, kLarge);
}

TEST(Listen, DefaultsToLoopback) {
  EXPECT_THAT(make_context().listen().url(), testing::StartsWith("tcp://127.0.0.1:"));
}

TEST(Listen, BeyondLoopbackNeedsNoConfiguredSecret) {
  Context context = make_context();
  // The port is taken, so the attempt gets as far as binding, and exposes nothing.
  const Listener first = context.listen();
  EXPECT_THAT([&] { (void)context.listen(tcp_url("0.0.0.0", port_of(first.url()))); },
              ThrowsMessage<InvalidArgument>(HasSubstr("in use")));
}

TEST(Listen, NamesAPortThatIsTaken) {
  Context context = make_context();
  const Listener first = context.listen();
  EXPECT_THAT([&] { (void)context.listen(first.url()); },
              ThrowsMessage<InvalidArgument>(
                  AllOf(HasSubstr(std::to_string(port_of(first.url()))), HasSubstr("in use"))));
}

TEST(Listen, IsNotDisturbedByStrays) {
  Context context = make_context();
  Listener listener = context.listen();
  const int port = port_of(listener.url());
  const Socket silent(AF_INET);
  silent.connect(port);
  Socket(AF_INET).connect(port);
  const Socket browser(AF_INET);
  browser.connect(port);
  browser.write("GET / HTTP/1.1\r\nHost: localhost\r\nAccept: " + std::string(300, '*') + "\r\n\r\n");
  EXPECT_TRUE(browser.is_hung_up_on());

  Pipe client = context.connect(listener.url());
  Pipe server = await(listener.accept());
  cross(client, server, kLarge);
  EXPECT_THAT(ending(listener.accept(0ms)), is("TimedOut"));
}

TEST(Listen, HangsUpOnASilentConnection) {
  Context context = make_context({"connect_timeout_s=0.1"});
  const Listener listener = context.listen();
  const Socket silent(AF_INET);
  silent.connect(port_of(listener.url()));
  EXPECT_TRUE(silent.is_hung_up_on());
}

TEST(Listen, TurnsPipesAwayWhileItsBacklogIsFull) {
  Context context = make_context({"transports=tcp"});
  Listener listener = context.listen();
  const auto visit = [&] {
    const Pipe pipe = context.connect(listener.url());
    return ending(pipe.connected());
  };
  for (int waiting = 0; waiting < 1024; ++waiting) ASSERT_EQ(visit(), "ok") << waiting;
  EXPECT_THAT(visit(), AllOf(is("Overloaded"), HasSubstr("accept")));
  await(listener.accept());
  EXPECT_EQ(visit(), "ok");
}

TEST(Listen, ClosingRefusesNewPipesAndKeepsAcceptedOnes) {
  Link link({"transports=tcp", "channels=basic"});
  const auto pending = link.listener.accept();
  link.listener.close();
  EXPECT_THAT(ending(pending), is("Closed"));
  const Pipe late = link.client_context.connect(link.listener.url());
  EXPECT_THAT(ending(late.connected()), is("PeerLost"));
  cross(link.client, link.server, kLarge);
  cross(link.server, link.client, kLarge);
}

}  // namespace
}  // namespace tensorway::test
