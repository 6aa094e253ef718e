// Futures that share a value, errors of other libraries, and receives that are given up.

#include <cstring>

#include "pipe/fixtures.h"
#include "tensorway/backend/attempt.h"

namespace tensorway::test {
namespace {

TEST(FutureTest, GetOnATemporaryLeavesTheValueToOtherCopies) {
  Link link;
  Payload memory({8}, 1);
  Exposure exposure =
      link.server_context.expose({memory.buffers().begin(), memory.buffers().end()}, Access::kReadOnly);
  const Piece piece{0, 0, link.client_context.allocate(8)};
  await(link.client_context.prepare(exposure.handle(), Direction::kGet, {&piece, 1}))
      .post("a notice too long to lie inside its string")
      .result.get();

  const Future<Notice> first = exposure.next_notice();
  EXPECT_EQ(Future(first).get().text, "a notice too long to lie inside its string");
  EXPECT_EQ(first.get().text, "a notice too long to lie inside its string");
  EXPECT_EQ(first.take().text, "a notice too long to lie inside its string");
  EXPECT_THROW(first.get(), InvalidArgument);
}

TEST(FutureTest, AValueThatCannotBeCopiedIsTakenOnce) {
  Link link;
  link.client.send(bytes_of("hello"));
  const Future<Descriptor> next = link.server.next();
  EXPECT_EQ(text_of(Future(next).get()), "hello");
  EXPECT_THAT([&] { next.take(); }, ThrowsMessage<InvalidArgument>(HasSubstr("taken already")));
}

TEST(AttemptTest, OnlyOtherLibrariesExceptionsGetTheFallbackKind) {
  EXPECT_THAT(describe(attempt(ErrorKind::kRemote, [] { throw TimedOut("late"); })), is("TimedOut"));
  EXPECT_EQ(attempt(ErrorKind::kRemote, [] { throw std::runtime_error("local"); })->kind(),
            ErrorKind::kRemote);
  EXPECT_THAT(describe(attempt(ErrorKind::kInvalidArgument, [] { throw 1; })), is("InvalidArgument"));
}

class StopTest : public testing::TestWithParam<std::string> {};

TEST_P(StopTest, AStoppedReceiveWritesNothingAfterItsReleaseAndThePipeGoesOn) {
  Link link(Settings{"channels=" + GetParam()});
  cross(link.client, link.server, kLarge);
  const Payload sent({4 * kLarge, kLarge}, 1);
  // From before the first byte to after the last.
  for (const auto delay : {0us, 200us, 2000us, 20000us}) {
    const Operation<void> sending = link.client.send({}, sent.buffers());
    const std::array targets{link.server_context.allocate(4 * kLarge), link.server_context.allocate(kLarge)};
    const Operation<void> receiving = link.server.receive(await(link.server.next()), targets);
    static_cast<void>(receiving.result.wait_for(delay));
    link.server.stop_receiving(receiving.result);
    const Failure& failure = outcome(receiving.result);
    EXPECT_TRUE(!failure || failure->kind() == ErrorKind::kCancelled) << describe(failure);
    await(receiving.released);

    for (const Buffer& target : targets) std::ranges::fill(target.bytes(), std::byte{7});
    cross(link.client, link.server, kLarge);
    await(sending.result);
    cross(link.client, link.server, kLarge);
    for (const Buffer& target : targets)
      EXPECT_TRUE(target.bytes().front() == std::byte{7} &&
                  std::memcmp(target.data, target.bytes().data() + 1, target.size - 1) == 0);
  }
}

INSTANTIATE_TEST_SUITE_P(Channels, StopTest, testing::Values("basic", "shm", "local"));

}  // namespace
}  // namespace tensorway::test
