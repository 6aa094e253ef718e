// The limits on one message, as a sender that keeps to the protocol meets them.

#include "pipe/fixtures.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::test {
namespace {

auto over(const std::string& key) { return AllOf(is("InvalidMessage"), HasSubstr(key)); }

Payload bytes_apart(std::size_t count) { return Payload(std::vector<std::size_t>(count, 1)); }

void expect_to_cross(Pipe& from, Pipe& to, std::size_t count) {
  const Payload source = bytes_apart(count);
  const Payload target = bytes_apart(count);
  source.fill(count);
  const auto sent = from.send({}, source.buffers());
  EXPECT_EQ(ending(to.receive(await(to.next()), target.buffers()).result), "ok");
  EXPECT_EQ(ending(sent.result), "ok");
  EXPECT_EQ(target.differences(count), "");
}

TEST(Limits, TheSendersOwnThrowAndThePeersFailTheSend) {
  Link link({}, {"max_buffers=3"});
  const Payload four = bytes_apart(4);
  EXPECT_THAT([&] { link.server.send({}, four.buffers()); },
              ThrowsMessage<InvalidMessage>(HasSubstr("limit of 3 (max_buffers of this end)")));
  const auto sent = link.client.send({}, four.buffers());
  EXPECT_THAT(ending(sent.result), over("limit of 3 (max_buffers of " + link.listener.url()));
  EXPECT_EQ(ending(sent.released), "ok");
  expect_to_cross(link.client, link.server, 3);
  expect_to_cross(link.server, link.client, 3);
}

TEST(Limits, TheLargestMessageThatAFrameAdmitsCrossesEveryChannel) {
  constexpr std::size_t kMost = ((256 << 10) - 64) / 16;
  // The last lists every buffer in a frame of its own.
  for (const char* channel : {"channels=basic", "channels=local"}) {
    Link link({channel}, {channel, "max_frame_bytes=256KiB"});
    EXPECT_THAT(ending(link.client.send({}, bytes_apart(kMost + 1).buffers()).result),
                over("max_frame_bytes"));
    expect_to_cross(link.client, link.server, kMost);
  }
}

TEST(Limits, MayBeRaised) {
  Link link({"max_buffers=300000"});
  link.client.send({}, std::vector<Buffer>(300'000));
  EXPECT_EQ(await(link.server.next()).buffers().size(), 300'000U);
}

TEST(Limits, OfThePeerAlsoHoldForWhatWasSentBeforeItsGreeting) {
  const Peer peer({}, {"max_buffers=2"});
  peer.freeze();
  Context context = make_context();
  Pipe pipe = context.connect(peer.url());
  const Payload large({kLarge});
  large.fill(1);
  const Payload too_many({kLarge, 1, 1});
  const auto refused = pipe.send(bytes_of("refused"), too_many.buffers());
  EXPECT_THAT(ending(pipe.send(bytes_of("late"), too_many.buffers(), {.timeout = 1ms}).result),
              is("TimedOut"));
  EXPECT_THAT(ending(pipe.send(bytes_of("late"), large.buffers(), {.timeout = 1ms}).result), is("TimedOut"));
  const auto admitted = pipe.send(bytes_of("admitted"), large.buffers());
  peer.thaw();

  EXPECT_THAT(ending(refused.result), over("max_buffers"));
  EXPECT_EQ(ending(refused.released), "ok");
  Descriptor echoed = await(pipe.next());
  EXPECT_EQ(text_of(echoed), "admitted");
  const Payload target({kLarge});
  await(pipe.receive(std::move(echoed), target.buffers()).result);
  EXPECT_EQ(target.differences(1), "");
  EXPECT_EQ(ending(admitted.result), "ok");
}

TEST(Limits, OnAResponseReachTheCallerAsAnError) {
  rpc::Agent caller("caller", builtin_registry(), make_config({"max_buffers=3"}));
  rpc::Agent callee("callee", builtin_registry(), make_config({"max_buffers=5"}));
  callee.handle(rpc::user_request(0), [](const rpc::Message& request, const rpc::WorkerInfo& /*caller*/) {
    return rpc::Message{rpc::user_response(0), "", std::vector<Buffer>(request.payload.size())};
  });
  const std::vector<rpc::WorkerInfo> group{{"caller", 0, caller.url()}, {"callee", 1, callee.url()}};
  caller.start(group);
  callee.start(group);
  const auto ask_for = [&](std::size_t tensors) {
    return ending(caller.call(1, {rpc::user_request(0), std::string(tensors, 't')}).result);
  };
  // The payload is a buffer too.
  EXPECT_THAT(ask_for(3), AllOf(is("RemoteError"), HasSubstr("max_buffers of worker \"caller\"")));
  EXPECT_THAT(ask_for(5), AllOf(is("RemoteError"), HasSubstr("limit of 5")));
  EXPECT_EQ(ask_for(2), "ok");
}

}  // namespace
}  // namespace tensorway::test
