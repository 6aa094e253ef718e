// What crosses a tls connection, and what the network sees of it.

#include <set>

#include "pipe/fixtures.h"
#include "tensorway/conformance/suite.h"
#include "tensorway/rpc/agent.h"
#include "tls/certificates.h"
#include "tls/relay.h"

namespace tensorway::test {
namespace {

class OverTls : public testing::TestWithParam<std::string> {};

TEST_P(OverTls, Passes) {
  const Peer peer({"--conformance"}, {"transports=tls", "channels=basic"});
  Context context = make_context({"transports=tls", "channels=basic"});
  const conformance::Options options{.seed = static_cast<std::uint64_t>(GTEST_FLAG_GET(random_seed)),
                                     .max_bytes = std::size_t{10} << 20,
                                     .transport = "tls",
                                     .channel = "basic"};
  const auto verdict = conformance::drive(context, builtin_registry(), peer.url(), GetParam(), options);
  EXPECT_TRUE(verdict.passed) << verdict.failure;
}

INSTANTIATE_TEST_SUITE_P(Conformance, OverTls, testing::ValuesIn(conformance::case_names()),
                         [](const auto& info) { return info.param; });

constexpr std::string_view kMetadata = "the metadata in the clear";
constexpr std::string_view kInlineText = "a small tensor in the clear";
constexpr std::string_view kBulkText = "a large tensor in the clear";

/// What the network sees of a call between two agents.
std::string wire_of_a_call(Config config) {
  config.host_id = "one";
  rpc::Agent caller("caller", builtin_registry(), config);
  config.host_id = "another";
  rpc::Agent callee("callee", builtin_registry(), config);
  callee.handle(rpc::user_request(0), [](rpc::Message message, const rpc::WorkerInfo& /*caller*/) {
    message.type = rpc::user_response(0);
    return message;
  });
  Relay relay(callee.url());
  const std::vector<rpc::WorkerInfo> group{{"caller", 0, caller.url()}, {"callee", 1, relay.url()}};
  caller.start(group);
  callee.start(group);

  std::string small(kInlineText);
  std::string large;
  while (large.size() < (1 << 20)) large += kBulkText;
  const auto call = caller.call(1, {rpc::user_request(0),
                                    std::string(kMetadata),
                                    {{small.data(), small.size()}, {large.data(), large.size()}}});
  const rpc::Message response = await(call.result);
  await(call.released);
  EXPECT_TRUE(std::ranges::equal(response.tensors.at(1).bytes(), bytes_of(large)));
  std::string seen = relay.seen();
  EXPECT_GT(seen.size(), 2 * large.size()) << "the tensors went another way";
  return seen;
}

TEST(Wire, ShowsPlainBytesOverTcpAndNoneOverTls) {
  Authority authority;
  const std::string plain = wire_of_a_call(make_config({"transports=shm,tcp"}));
  const std::string sealed =
      wire_of_a_call(Config::defaults()) + wire_of_a_call(make_config(authority.settings()));
  for (const std::string_view text : {kMetadata, kInlineText, kBulkText, std::string_view("callee")}) {
    EXPECT_NE(plain.find(text), std::string::npos) << text;
    EXPECT_EQ(sealed.find(text), std::string::npos) << text;
  }
}

TEST(Wire, AChannelWithANetworkPathOfItsOwnMustBeNamedByBothEnds) {
  Authority authority;
  const auto routed = [&](const Settings& dialling, const Settings& listening) {
    const Link link(authority.settings(dialling), authority.settings(listening));
    std::set<std::string> names;
    for (const Route& route : link.client.info().routes)
      names.insert(route.channels.begin(), route.channels.end());
    return names;
  };
  const Settings named{"channels=ucx,nccl,basic"};
  EXPECT_THAT(routed({"stripes=2"}, {"stripes=2"}), testing::ElementsAre("basic", "cuda_staged", "striped"));
  EXPECT_THAT(routed(named, {}), testing::ElementsAre("basic"));
  EXPECT_THAT(routed({}, named), testing::ElementsAre("basic"));
  EXPECT_THAT(routed(named, named), testing::ElementsAre("basic", "nccl", "ucx"));
}

TEST(Wire, OneFlippedBitFailsTheTransfer) {
  Authority authority;
  Context server = make_context(authority.settings());
  Listener listener = server.listen();
  Relay relay(listener.url());
  Context client = make_context(authority.settings());
  Pipe from = client.connect(relay.url());
  Pipe to = await(listener.accept());
  cross(from, to, 1 << 20);
  relay.damage_after(500'000);
  EXPECT_THAT([&] { cross(from, to, 1 << 20); }, ThrowsMessage<PeerLost>(HasSubstr("TLS stream is damaged")));
}

TEST(Tls, CarriesMoreThanOneKeysWorthInBothDirectionsAtOnce) {
  Authority authority;
  Link link(authority.settings(), authority.settings());
  const auto flow = [](Pipe& from, Pipe& to) {
    for (int round = 0; round < 9; ++round) EXPECT_NO_THROW(cross(from, to, kLarge));
  };
  const std::jthread back(flow, std::ref(link.server), std::ref(link.client));
  flow(link.client, link.server);
}

TEST(Tls, DeliversWhatWasSentBeforeTheCloseAndOutlivesAKilledPeer) {
  Authority authority;
  Link link(authority.settings(), authority.settings());
  const std::string metadata(kMaxMetadataBytes, 'm');
  for (int i = 0; i < 200; ++i) await(link.client.send(bytes_of(metadata)).result);
  link.client_context.close();
  for (int i = 0; i < 200; ++i) ASSERT_EQ(text_of(await(link.server.next())), metadata);
  EXPECT_THAT(ending(link.server.next()), is("Closed"));

  Peer peer({}, authority.settings());
  Pipe pipe = link.server_context.connect(peer.url());
  echo(pipe, kLarge);
  peer.freeze();
  // More than the sockets hold, so that writing goes on after the peer has gone.
  Operation<void> last;
  for (int i = 0; i < 500; ++i) last = pipe.send(bytes_of(metadata));
  peer.kill();
  EXPECT_THAT(ending(last.result), is("PeerLost"));
}

}  // namespace
}  // namespace tensorway::test
