// Peers that die or freeze: every operation still gets one result, and every buffer comes back.

#include <array>
#include <atomic>
#include <csignal>

#include "pipe/fixtures.h"

namespace tensorway::test {
namespace {

class PeerFailure : public OnEveryBackend {
 protected:
  Peer peer_{{}, settings_};
  Context context_ = make_context(settings_);
  Pipe pipe_ = context_.connect(peer_.url());
};

TEST_P(PeerFailure, DeathFailsWhatIsPendingAndReleasesItsBuffers) {
  echo(pipe_, kLarge);
  peer_.freeze();
  std::optional<Payload> payload(std::vector{kLarge});
  const auto owner = payload->owner();
  const auto sent = pipe_.send({}, payload->buffers());
  payload.reset();
  const auto next = pipe_.next();
  peer_.kill();
  EXPECT_THAT(ending(sent.result), AllOf(is("PeerLost"), HasSubstr(pipe_.info().peer)));
  EXPECT_THAT(ending(next), is("PeerLost"));
  EXPECT_EQ(ending(sent.released), "ok");
  EXPECT_TRUE(owner.expired());
  EXPECT_THAT(ending(pipe_.send({}).result), is("PeerLost"));
}

TEST_P(PeerFailure, DeathInMidTransferGivesTheRightBytesOrPeerLost) {
  const Payload source({4 * kLarge});
  const Payload target({4 * kLarge});
  source.fill(1);
  pipe_.send({}, source.buffers());
  const auto received = pipe_.receive(await(pipe_.next()), target.buffers());
  peer_.kill();
  if (outcome(received.result)) {
    EXPECT_THAT(ending(received.result), is("PeerLost"));
  } else {
    EXPECT_EQ(target.differences(1), "");
  }
  EXPECT_EQ(ending(received.released), "ok");
}

TEST_P(PeerFailure, WhatTheDeadOnlyAnnouncedCannotBeReceived) {
  const Payload payload({kLarge});
  pipe_.send({}, payload.buffers());
  Descriptor descriptor = await(pipe_.next());
  peer_.kill();
  const Payload target({kLarge});
  const auto received = pipe_.receive(std::move(descriptor), target.buffers());
  EXPECT_THAT(ending(received.result), is("PeerLost"));
  EXPECT_EQ(ending(received.released), "ok");
}

TEST_P(PeerFailure, WritingToTheDeadRaisesNoSigpipe) {
  ASSERT_NE(std::signal(SIGPIPE, SIG_DFL), SIG_ERR);
  echo(pipe_, kLarge);
  peer_.kill();
  const Payload payload({kMaxInlineBytes, kLarge});
  std::vector<Operation<void>> sends(50);
  for (auto& sent : sends) sent = pipe_.send({}, payload.buffers());
  for (const auto& sent : sends) EXPECT_THAT(ending(sent.result), is("PeerLost"));
}

TEST_P(PeerFailure, AFrozenPeerDelaysNoTimeOutAndGivesNoSecondResult) {
  echo(pipe_, kLarge);
  peer_.freeze();
  const Payload payload({kLarge});
  const auto sent = pipe_.send({}, payload.buffers(), {.timeout = 20ms});
  const auto next = pipe_.next(20ms);
  const auto results = std::make_shared<std::array<std::atomic<int>, 3>>();
  sent.result.on_done([results](const auto&) { ++(*results)[0]; });
  sent.released.on_done([results](const auto&) { ++(*results)[1]; });
  next.on_done([results](const auto&) { ++(*results)[2]; });
  EXPECT_THAT(ending(sent.result), is("TimedOut"));
  EXPECT_THAT(ending(next), is("TimedOut"));

  EXPECT_EQ(ending(sent.released), "ok");
  peer_.kill();
  context_.close();
  EXPECT_THAT(ending(sent.result), is("TimedOut"));
  for (const auto& count : *results) EXPECT_EQ(count.load(), 1);
}

TEST_P(PeerFailure, ClosingDoesNotWaitForAFrozenPeer) {
  echo(pipe_, kLarge);
  peer_.freeze();
  const Payload payload({kLarge});
  const auto sent = pipe_.send({}, payload.buffers());
  context_.close();
  EXPECT_TRUE(sent.released.done());
  EXPECT_THAT(ending(sent.result), is("Closed"));
}

TEST_P(PeerFailure, OtherPipesCarryOn) {
  const Peer other({}, settings_);
  Pipe healthy = context_.connect(other.url());
  echo(pipe_, kLarge);
  peer_.freeze();
  pipe_.send({}, Payload({kLarge}).buffers());
  echo(healthy, kLarge);
  peer_.kill();
  echo(healthy, kLarge);
}

INSTANTIATE_TEST_SUITE_P(Pipe, PeerFailure, testing::ValuesIn(backends_between_processes()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tensorway::test
