// Heartbeats: a pipe gives up a peer that is silent, and no other.

#include <atomic>

#include "pipe/fixtures.h"

namespace tensorway::test {
namespace {

constexpr const char* kImpatient = "peer_timeout_s=0.5";
/// Several of those time-outs.
constexpr auto kLongWhile = 1500ms;

auto given_up(const Pipe& pipe) {
  return AllOf(is("PeerLost"), HasSubstr("peer lost"), HasSubstr(pipe.info().peer),
               HasSubstr("peer_timeout_s"));
}

Settings with(Settings settings, const char* one_more) {
  settings.emplace_back(one_more);
  return settings;
}

class FrozenPeer : public OnEveryBackend {};

TEST_P(FrozenPeer, IsGivenUpForGoodAndItsBuffersAreReleased) {
  const Peer peer({}, settings_);
  // A process's first TLS handshake makes its key, which under a sanitizer can outlast the short time-out.
  Context patient = make_context(settings_);
  await(patient.connect(peer.url()).connected());
  patient.close();
  Context context = make_context(with(settings_, kImpatient));
  Pipe pipe = context.connect(peer.url());
  echo(pipe, kLarge);
  peer.freeze();
  std::optional<Payload> payload(std::vector{kLarge});
  const auto owner = payload->owner();
  const auto sent = pipe.send({}, payload->buffers());
  payload.reset();
  const auto next = pipe.next();
  EXPECT_THAT(ending(sent.result), given_up(pipe));
  EXPECT_THAT(ending(next), given_up(pipe));
  EXPECT_EQ(ending(sent.released), "ok");
  EXPECT_TRUE(owner.expired());

  peer.thaw();
  EXPECT_THAT(ending(pipe.send({}).result), given_up(pipe));
}

INSTANTIATE_TEST_SUITE_P(Pipe, FrozenPeer, testing::ValuesIn(backends_between_processes()),
                         testing::PrintToStringParamName());

TEST(Silence, DiallingAFrozenPeerEndsLongBeforeTheConnectTimeOut) {
  const Peer peer({});
  peer.freeze();
  Context context = make_context({kImpatient, "connect_timeout_s=3600"});
  const Pipe pipe = context.connect(peer.url());
  EXPECT_THAT(ending(pipe.connected()), AllOf(is("PeerLost"), HasSubstr(peer.url())));
}

TEST(Silence, OtherPipesOfTheContextCarryOn) {
  const Peer frozen({});
  const Peer well({});
  Context context = make_context({kImpatient});
  Pipe lost = context.connect(frozen.url());
  Pipe kept = context.connect(well.url());
  echo(lost, 8);
  frozen.freeze();
  const auto next = lost.next();
  while (!next.done()) echo(kept, 1 << 17);
  EXPECT_THAT(ending(next), given_up(lost));
  echo(kept, kLarge);
}

TEST(Silence, AnIdlePeerWithALongerTimeOutBeatsAsFastAsThisEndNeeds) {
  Link dialler_needs({kImpatient}, {"peer_timeout_s=3600"});
  Link listener_needs({"peer_timeout_s=3600", "transports=tcp"}, {kImpatient, "transports=tcp"});
  EXPECT_THAT(ending(dialler_needs.client.next(kLongWhile)), is("TimedOut"));
  for (Link* link : {&dialler_needs, &listener_needs}) cross(link->client, link->server, 8);
}

TEST(Silence, APeerThatNeitherReceivesNorLeavesItsCallbackIsKept) {
  Link link({kImpatient, "transports=tcp"});
  cross(link.client, link.server, kLarge);
  std::atomic<bool> finished = false;
  std::atomic<int> busy = 0;
  for (int i = 0; i < 4; ++i) {
    ++busy;
    link.server.connected().on_done([&](const Future<void>& /*connected*/) {
      finished.wait(false);
      --busy;
    });
  }
  const Payload source({kLarge});
  source.fill(1);
  const auto sent = link.client.send({}, source.buffers());
  EXPECT_FALSE(sent.result.wait_for(kLongWhile));
  finished = true;
  finished.notify_all();

  const Payload target({kLarge});
  EXPECT_EQ(ending(link.server.receive(await(link.server.next()), target.buffers()).result), "ok");
  EXPECT_EQ(target.differences(1), "");
  link.server_context.close();
  EXPECT_EQ(busy, 0);
}

// As when a whole job is suspended, or a laptop sleeps.
TEST(Silence, AProcessThatWasItselfFrozenBlamesNobody) {
  const Peer peer({}, {kImpatient});
  Context context = make_context();
  Pipe pipe = context.connect(peer.url());
  echo(pipe, 8);
  peer.freeze();
  EXPECT_THAT(ending(pipe.next(kLongWhile)), is("TimedOut"));
  peer.thaw();
  echo(pipe, kLarge);
}

}  // namespace
}  // namespace tensorway::test
