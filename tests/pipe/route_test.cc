// Which channel carries a buffer, and what happens when it cannot.

#include <linux/tcp.h>
#include <netinet/in.h>

#include <algorithm>

#include "pipe/fixtures.h"
#include "pipe/sockets.h"

namespace tensorway::test {
namespace {

using testing::ElementsAre;
using testing::Field;

TEST(Route, UsesOnlyChannelsThatBothEndsConfigured) {
  const Peer peer({}, {"channels=shm,basic"});
  Context context = make_context({"channels=local,cma,basic"});
  Pipe pipe = context.connect(peer.url());
  echo(pipe, kLarge);
  EXPECT_THAT(pipe.info().channels, ElementsAre(Field(&ChannelUse::name, "basic")));
  EXPECT_THAT(pipe.info().routes, ElementsAre(Field(&Route::channels, ElementsAre("basic"))));
  EXPECT_EQ(use_of(pipe, "basic").bytes_sent, kLarge);
  EXPECT_EQ(use_of(pipe, "basic").bytes_received, kLarge);
}

TEST(Route, EachSenderFollowsItsOwnOrder) {
  Link link({"channels=shm,basic"}, {"channels=basic,shm"});
  cross(link.client, link.server, kLarge);
  cross(link.server, link.client, kLarge + 1);
  EXPECT_EQ(use_of(link.client, "shm").bytes_sent, kLarge);
  EXPECT_EQ(use_of(link.server, "basic").bytes_sent, kLarge + 1);
}

TEST(Route, CmaLeavesSmallerTransfersToShm) {
  if (const std::string obstacle = Backends{"shm", "cma"}.obstacle(); !obstacle.empty())
    GTEST_SKIP() << obstacle;
  constexpr std::size_t kThreshold = std::size_t{4} << 20;
  Link link({"channels=cma,basic,shm"}, {"channels=cma,basic,shm"});
  cross(link.client, link.server, kThreshold - 1);
  cross(link.client, link.server, kThreshold);
  EXPECT_EQ(use_of(link.client, "shm").bytes_sent, kThreshold - 1);
  EXPECT_EQ(use_of(link.client, "cma").bytes_sent, kThreshold);
  EXPECT_THAT(link.client.info().routes,
              ElementsAre(AllOf(Field(&Route::min_bytes, 0),
                                Field(&Route::channels, ElementsAre("shm", "cma", "basic"))),
                          AllOf(Field(&Route::min_bytes, kThreshold),
                                Field(&Route::channels, ElementsAre("cma", "basic", "shm")))));
}

TEST(Route, PrefersLocalWithinAProcess) {
  Link link;
  cross(link.client, link.server, kLarge);
  EXPECT_EQ(use_of(link.client, "local").bytes_sent, kLarge);
}

void expect_only_small_messages(const Settings& flags, const Settings& theirs, const Settings& ours,
                                const std::string& cause) {
  const Peer peer(flags, theirs);
  Context context = make_context(ours);
  Pipe pipe = context.connect(peer.url());
  const auto sent = pipe.send({}, Payload({kLarge}).buffers());
  EXPECT_THAT(ending(sent.result), AllOf(is("InvalidArgument"), HasSubstr("channel"), HasSubstr(cause)));
  EXPECT_EQ(ending(sent.released), "ok");
  echo(pipe, 8);
}

TEST(Route, WithoutACommonChannelConnectingFails) {
  const Peer peer({}, {"channels=shm"});
  Context context = make_context({"channels=basic"});
  const Pipe pipe = context.connect(peer.url());
  EXPECT_THAT(ending(pipe.connected()), AllOf(is("InvalidArgument"), HasSubstr("basic"), HasSubstr("shm")));
}

TEST(Route, LocalDoesNotReachAnotherProcess) {
  expect_only_small_messages({}, {"channels=local"}, {"channels=local"}, "local");
}

TEST(Route, NeverFallsBackToAChannelThatIsNotConfigured) {
  expect_only_small_messages({"--forbid-cma"}, {}, {"channels=cma"}, "cma");
}

TEST(Route, ADeviceWithoutAChannelFailsOnlyItsOwnMessage) {
  Link link({"channels=shm,basic"});
  const Payload payload({8});
  Buffer buffer = payload.buffers()[0];
  buffer.target = Device{DeviceType::kCuda, 1};
  const auto sent = link.client.send({}, {&buffer, 1});
  EXPECT_THAT(ending(sent.result), AllOf(is("InvalidArgument"), HasSubstr("cuda")));

  EXPECT_EQ(await(link.server.next()).buffers()[0].target, buffer.target);
  cross(link.client, link.server, kLarge);
}

TEST(Route, LargeBuffersStayOffTheControlConnection) {
  const Settings settings{"transports=tcp", "channels=basic"};
  const Peer peer({}, settings);
  Context context = make_context(settings);
  Pipe pipe = context.connect(peer.url());
  echo(pipe, kMaxInlineBytes);
  // Channels connect at first use, so this is the control connection and nothing else.
  const auto before = open_descriptors();
  echo(pipe, kLarge);

  std::vector<std::uint64_t> received;
  for (const auto& entry : before) {
    tcp_info info{};
    socklen_t size = sizeof info;
    if (getsockopt(entry.first, IPPROTO_TCP, TCP_INFO, &info, &size) == 0)
      received.push_back(info.tcpi_bytes_received);
  }
  EXPECT_THAT(received,
              ElementsAre(AllOf(testing::Gt(kMaxInlineBytes), testing::Lt(kMaxInlineBytes + 4096))));
}

/// The parameter says whether the process that may not read others is the one that dials.
class ForbiddenCma : public testing::TestWithParam<bool> {};

TEST_P(ForbiddenCma, FallsBackInThatDirectionAndSaysWhyOnce) {
  if (const std::string obstacle = Backends{"shm", "cma"}.obstacle(); !obstacle.empty())
    GTEST_SKIP() << obstacle;
  const Settings settings{"channels=cma,shm,basic", "cma_allow_ptrace=true"};
  testing::internal::CaptureStderr();
  Context context = make_context(settings);
  Listener listener = context.listen();
  Settings flags{"--forbid-cma"};
  if (GetParam()) flags.push_back("--dial=" + listener.url());
  Peer peer(flags, settings);
  Pipe pipe = GetParam() ? await(listener.accept()) : context.connect(peer.url());

  echo(pipe, 8);
  EXPECT_EQ(use_of(pipe, "cma").unusable, "") << "a channel is probed at first use, not before";
  for (int i = 0; i < 3; ++i) echo(pipe, kLarge);
  EXPECT_EQ(use_of(pipe, "cma").bytes_sent, 0);
  EXPECT_EQ(use_of(pipe, "shm").bytes_sent, 3 * kLarge);
  EXPECT_EQ(use_of(pipe, "cma").bytes_received, 3 * kLarge);
  EXPECT_THAT(use_of(pipe, "cma").unusable, HasSubstr("not permitted"));
  EXPECT_EQ(context.metrics().at(0).channels.at("cma").fallbacks, 3);
  EXPECT_THAT(pipe.info().routes, testing::Each(Field(&Route::channels, ElementsAre("shm", "basic"))));

  const std::string theirs = peer.finish();
  const std::string log = theirs + testing::internal::GetCapturedStderr();
  EXPECT_EQ(std::ranges::count(log, '\n'), 1) << log;
  EXPECT_THAT(log, AllOf(HasSubstr("cma"), HasSubstr("not permitted")));
}

INSTANTIATE_TEST_SUITE_P(Route, ForbiddenCma, testing::Bool());

}  // namespace
}  // namespace tensorway::test
