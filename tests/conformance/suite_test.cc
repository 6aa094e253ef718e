// The suite is only worth its passes if it can fail.

#include <gmock/gmock.h>

#include "conformance/peer.h"
#include "conformance/server.h"
#include "tensorway/conformance/payload.h"

namespace tensorway::test {
namespace {

using conformance::Payload;
using testing::AllOf;
using testing::HasSubstr;
using namespace std::chrono_literals;

TEST(Payload, FindsOneFlippedBit) {
  const Payload payload({3, 1 << 20});
  payload.fill(7);
  EXPECT_EQ(payload.differences(7), "");
  payload.buffers()[1].bytes()[900'001] ^= std::byte{1};
  EXPECT_THAT(payload.differences(7), HasSubstr("buffer 1: byte 900001 of 1048576"));
}

TEST(Payload, FindsAWriteOnEitherSideOfABuffer) {
  for (const int offset : {-1, 10}) {
    const Payload payload({10});
    payload.fill(7);
    *(payload.buffers()[0].bytes().data() + offset) = std::byte{0};
    EXPECT_THAT(payload.differences(7), HasSubstr("guard"));
  }
}

TEST(Payload, FindsSwappedChunks) {
  constexpr std::size_t kChunk = 256 << 10;
  const Payload payload({2 * kChunk});
  payload.fill(7);
  const auto bytes = payload.buffers()[0].bytes();
  std::ranges::swap_ranges(bytes.first(kChunk), bytes.last(kChunk));
  EXPECT_NE(payload.differences(7), "");
}

TEST(Payload, TellsMissingBytesFromLateOnes) {
  const Payload payload({1});
  EXPECT_THAT(payload.differences(7), HasSubstr("never written"));
  payload.scribble();
  EXPECT_THAT(payload.differences(7), HasSubstr("after its release"));
  EXPECT_EQ(payload.differences_from_scribble(), "");
  payload.fill(7);
  EXPECT_NE(payload.differences_from_scribble(), "");
}

class Suite : public testing::Test {
 protected:
  conformance::Verdict drive(const std::string& url, std::string_view name,
                             const conformance::Options& options) {
    return conformance::drive(context_, builtin_registry(), url, name, options);
  }

  Context context_{builtin_registry(), make_config({"transports=tcp", "channels=basic"})};
};

TEST_F(Suite, ReportsTheSeedAndBothEndsThenServesOn) {
  const Server server(context_);
  const auto verdict = drive(server.url(), "route", {.seed = 4711, .channel = "shm"});
  EXPECT_FALSE(verdict.passed);
  EXPECT_THAT(verdict.failure, AllOf(HasSubstr("route"), HasSubstr("seed 4711"), HasSubstr("driving end"),
                                     HasSubstr("serving end"), HasSubstr("\"shm\" carried 0")));
  EXPECT_TRUE(drive(server.url(), "route", {.channel = "basic"}).passed);
}

TEST_F(Suite, FailsOnAnotherTransport) {
  const Server server(context_);
  EXPECT_THAT(drive(server.url(), "route", {.transport = "shm"}).failure, HasSubstr("\"tcp\", not \"shm\""));
}

TEST_F(Suite, FailsAtTheDeadlineWhenThePeerIsFrozen) {
  const Peer peer({"--conformance"});
  peer.freeze();
  const auto verdict = drive(peer.url(), "route", {.deadline = 100ms});
  EXPECT_FALSE(verdict.passed);
  EXPECT_THAT(verdict.failure, AllOf(HasSubstr("deadline"), HasSubstr("no verdict")));
}

TEST_F(Suite, ListsTheCasesForAnUnknownName) {
  const Server server(context_);
  EXPECT_THAT([&] { drive(server.url(), "rout", {}); },
              testing::ThrowsMessage<InvalidArgument>(AllOf(HasSubstr("\"rout\""), HasSubstr("random_mix"))));
}

}  // namespace
}  // namespace tensorway::test
