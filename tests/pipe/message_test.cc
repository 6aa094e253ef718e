// Wrong calls, limits, time-outs and the sender's queue.

#include <cstring>

#include "pipe/fixtures.h"

namespace tensorway::test {
namespace {

TEST(Message, WrongTargetsLeaveTheDescriptorWithTheCaller) {
  Link link;
  const Payload source({8, kLarge});
  source.fill(1);
  link.client.send(bytes_of("weights"), source.buffers());
  Descriptor descriptor = await(link.server.next());

  const Payload target({8, kLarge});
  const Buffer small = target.buffers()[0];
  const Buffer large = target.buffers()[1];
  Buffer on_gpu = large;
  on_gpu.device = {DeviceType::kCuda, 0};
  const Buffer null{.size = kLarge};
  // NOLINTBEGIN(bugprone-use-after-move): a refused call must not take it
  for (const auto& wrong : std::vector<std::vector<Buffer>>{
           {}, {small}, {large, small}, {small, large, small}, {small, on_gpu}, {small, null}}) {
    EXPECT_THROW(link.server.receive(std::move(descriptor), wrong), InvalidArgument);
  }
  EXPECT_THROW(link.client.receive(std::move(descriptor), target.buffers()), InvalidArgument);
  EXPECT_EQ(text_of(descriptor), "weights");
  await(link.server.receive(std::move(descriptor), target.buffers()).result);
  EXPECT_THROW(link.server.receive(std::move(descriptor), target.buffers()), InvalidArgument);
  // NOLINTEND(bugprone-use-after-move)
  EXPECT_EQ(target.differences(1), "");
}

TEST(Message, ARefusedSendNamesTheLimitAndChangesNothing) {
  Link link;
  const std::string metadata(kMaxMetadataBytes + 1, 'x');
  EXPECT_THAT([&] { link.client.send(bytes_of(metadata)); },
              ThrowsMessage<InvalidMessage>(HasSubstr(std::to_string(kMaxMetadataBytes))));
  EXPECT_THAT([&] { link.client.send({}, std::vector<Buffer>(kMaxBuffers + 1)); },
              ThrowsMessage<InvalidMessage>(HasSubstr(std::to_string(kMaxBuffers))));
  EXPECT_THROW(link.client.send({}, std::vector{Buffer{.size = 8}}), InvalidArgument);
  cross(link.client, link.server, 8);
}

TEST(Message, MetadataIsCopiedEvenBeforeThePipeHasConnected) {
  const Peer peer({});
  peer.freeze();
  Context context = make_context();
  Pipe pipe = context.connect(peer.url());
  std::string metadata = "first draft";
  pipe.send(bytes_of(metadata));
  metadata[0] = 'F';
  peer.thaw();
  EXPECT_EQ(text_of(await(pipe.next())), "first draft");
}

TEST(Message, ATimedOutNextConsumesNothingButAnAbandonedWaitCarriesOn) {
  Link link;
  EXPECT_THROW(await(link.server.next(5ms)), TimedOut);
  const auto next = link.server.next();
  EXPECT_FALSE(next.wait_for(5ms));
  EXPECT_THROW(next.wait([] { throw std::logic_error("interrupted"); }), std::logic_error);
  link.client.send(bytes_of("one"));
  EXPECT_EQ(text_of(await(next)), "one");
}

TEST(Message, TheLongestTimeOutDoesNotWrapAround) {
  Link link;
  const auto next = link.server.next(Clock::duration::max());
  EXPECT_FALSE(next.wait_for(20ms));
  link.client.send({}, {}, {.timeout = Clock::duration::max()});
  EXPECT_TRUE(next.wait_for(Clock::duration::max()));
  EXPECT_EQ(ending(next), "ok");
}

TEST(Message, ClosingFailsPendingAndLaterCallsAtBothEnds) {
  Link link;
  const auto here = link.client.next();
  const auto there = link.server.next();
  link.client.close();
  link.client.close();
  EXPECT_THAT(ending(here), is("Closed"));
  EXPECT_THAT(ending(there), is("Closed"));
  EXPECT_THAT(ending(link.client.send({}).result), is("Closed"));
  EXPECT_THAT(ending(link.server.send({}).result), is("Closed"));
}

TEST(Message, OneThatOnlyWaitsForItsTurnSurvivesTheSendersClose) {
  Link link;
  await(link.client.send(bytes_of("first"), {}, {.lane = 1}).result);
  await(link.client.send(bytes_of("second"), {}, {.lane = 1}).result);
  Descriptor first = await(link.server.next());
  const auto second = link.server.receive(await(link.server.next()));
  link.client.close();
  EXPECT_THAT(ending(link.server.next()), is("Closed"));
  EXPECT_EQ(ending(link.server.receive(std::move(first)).result), "ok");
  EXPECT_EQ(ending(second.result), "ok");
}

TEST(Queue, BoundsCopiedBytesButAdmitsALargerMessageAlone) {
  const Peer peer({});
  peer.freeze();
  Context context = make_context({"max_queued_bytes=1000"});
  Pipe pipe = context.connect(peer.url());
  const std::string metadata(5000, 'x');
  pipe.send(bytes_of(metadata));
  // The hook runs only if the queue is full.
  const SendOptions give_up{.wait_for_room = [](const Future<void>&) { throw std::logic_error("no room"); }};
  EXPECT_THROW(pipe.send(bytes_of("abandoned"), {}, give_up), std::logic_error);
  peer.thaw();
  pipe.send(bytes_of("waited"));
  EXPECT_EQ(text_of(await(pipe.next())), metadata);
  EXPECT_EQ(text_of(await(pipe.next())), "waited");
}

TEST(Queue, ClosingFreesASenderThatWaitsForRoom) {
  static Link* current = nullptr;
  Link link({"max_queued_messages=1"});
  current = &link;
  link.client.send({});
  const auto sent = link.client.send({}, {}, {.wait_for_room = [](const Future<void>& room) {
                                       current->server.close();
                                       outcome(room);
                                     }});
  EXPECT_THAT(ending(sent.result), is("Closed"));
}

using Huge = OnEveryBackend;

// Needs 13 GiB of memory. Run it with --gtest_also_run_disabled_tests.
TEST_P(Huge, DISABLED_ABufferOver4GiBArrives) {
  const Peer peer({}, settings_);
  Context context = make_context(settings_);
  Pipe pipe = context.connect(peer.url());
  const std::size_t size = (std::size_t{4} << 30) + 4097;
  const Buffer source = context.allocate(size);
  const Buffer target = context.allocate(size);
  conformance::write_pattern(source.bytes(), 1);
  pipe.send({}, {&source, 1});
  pipe.receive(pipe.next().get(), {&target, 1}).result.get();
  EXPECT_EQ(std::memcmp(source.data, target.data, size), 0);
}

INSTANTIATE_TEST_SUITE_P(Message, Huge, testing::ValuesIn(backends_between_processes()),
                         testing::PrintToStringParamName());

}  // namespace
}  // namespace tensorway::test
