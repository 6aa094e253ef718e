// Cancelling, expiring, and responses that land in the caller's memory.

#include <gmock/gmock.h>

#include <thread>

#include "rpc/group.h"

namespace tensorway::rpc::test {
namespace {

using namespace std::chrono_literals;

constexpr MessageType kHold = user_request(5);
constexpr MessageType kCount = user_request(6);

/// The callee has one thread, which `kHold` takes until it is let go.
class CancellingTest : public testing::Test {
 protected:
  CancellingTest() : group_(2, Config::defaults(), {.handler_threads = 1}) {
    group_[1].handle(kHold, [this](const Message& request, const WorkerInfo& /*caller*/) {
      started_.add();
      go_.await();
      return answer(request);
    });
    group_[1].handle(kCount, [this](const Message& request, const WorkerInfo& /*caller*/) {
      ran_.add();
      return answer(request);
    });
    group_.start();
    holding_ = group_[0].call(1, {kHold});
    started_.await();
  }

  std::size_t runs_once_free() {
    // Its answer comes behind whatever the callee was told before.
    EXPECT_FALSE(group_[0].cancel(holding_).get());
    go_.add();
    EXPECT_EQ(outcome(holding_), "ok");
    EXPECT_EQ(outcome(group_[0].call(1, {kEcho}, {.lane = 1})), "ok");
    return ran_.count();
  }

  Tally started_;
  Tally go_;
  Tally ran_;
  Group group_;
  PendingCall holding_;
};

TEST_F(CancellingTest, ACancelledCallNeverRunsAndItsLaneGoesOn) {
  for (const Lane lane : {kNoLane, Lane{1}}) {
    const PendingCall call = group_[0].call(1, {kCount, "", {tensor_of(noise(kMiB, 1))}}, {.lane = lane});
    EXPECT_TRUE(group_[0].cancel(call).get());
    EXPECT_THAT(outcome(call), testing::StartsWith("Cancelled"));
    EXPECT_TRUE(group_[0].cancel(call).get());
  }
  EXPECT_EQ(runs_once_free(), 0U);
  EXPECT_FALSE(group_[0].cancel(holding_).get());
}

TEST_F(CancellingTest, AnExpiredCallRunsOnlyIfItIsMeantTo) {
  for (const bool runs_late : {false, false, true})
    EXPECT_THAT(outcome(group_[0].call(1, {kCount}, {.timeout = 1ms}, {.runs_late = runs_late})),
                testing::StartsWith("TimedOut"));
  EXPECT_EQ(runs_once_free(), 1U);
}

TEST_F(CancellingTest, EitherTheCancellationOrTheCallWinsARace) {
  runs_once_free();
  std::size_t expected = 0;
  for (int round = 0; round < 500; ++round) {
    const PendingCall call = group_[0].call(1, {kCount});
    const bool cancelled = group_[0].cancel(call).get();
    EXPECT_EQ(call.result.failure().has_value(), cancelled);
    expected += cancelled ? 0 : 1;
  }
  group_[0].call(1, {kEcho}).result.get();
  EXPECT_EQ(ran_.count(), expected);
}

/// Answers `kAsk` with the request's tensors, in place.
class InPlaceTest : public testing::Test {
 protected:
  InPlaceTest() : group_(2) {
    group_[1].handle(kAsk, [](Message request, const WorkerInfo& caller) {
      request.in_place = true;
      return echo(std::move(request), caller);
    });
    group_.start();
  }

  Group group_;
};

TEST_F(InPlaceTest, TheLastTensorsLandInTheTargets) {
  const std::vector<Buffer> sent{tensor_of("own"), tensor_of("small"), tensor_of(noise(5 * kMiB, 1))};
  const std::vector<Buffer> targets{tensor_of("....."), tensor_of(std::string(5 * kMiB, '.'))};
  const Message response =
      group_[0].call(1, {kAsk, noise(kMiB, 2), sent}, {}, {.targets = targets}).result.get();
  EXPECT_TRUE(response.payload == noise(kMiB, 2));
  EXPECT_EQ(contents(response.tensors.at(0)), "own");
  for (std::size_t index = 0; index < 2; ++index) {
    EXPECT_EQ(response.tensors.at(index + 1).data, targets[index].data);
    EXPECT_TRUE(contents(targets[index]) == contents(sent[index + 1]));
  }
}

TEST_F(InPlaceTest, AnyOtherResponseWritesNothing) {
  const std::vector<Buffer> targets{tensor_of(".."), tensor_of("..")};
  const auto ask = [&](MessageType type, std::vector<Buffer> tensors) {
    return outcome(group_[0].call(1, {type, "", std::move(tensors)}, {}, {.targets = targets}));
  };
  EXPECT_THAT(ask(kAsk, {tensor_of("ab"), tensor_of("abc")}), testing::HasSubstr("buffer 1 is 3 bytes"));
  EXPECT_THAT(ask(kAsk, {tensor_of("ab")}), testing::StartsWith("InvalidArgument"));
  EXPECT_EQ(ask(kEcho, {tensor_of("ab"), tensor_of("cd")}), "ok");
  EXPECT_EQ(contents(targets[0]), "..");
}

TEST_F(InPlaceTest, AFailureIsReportedOnlyOnceWritesHaveStopped) {
  constexpr std::size_t kSize = 48 * kMiB;
  const Buffer target = tensor_of(std::string(kSize, '.'));
  const PendingCall call =
      group_[0].call(1, {kAsk, "", {tensor_of(std::string(kSize, 'x'))}}, {}, {.targets = {target}});
  const auto landing = [&] {
    const std::vector<PeerMetrics> peers = group_[0].context().metrics();
    return std::ranges::any_of(peers.at(0).channels,
                               [](const auto& entry) { return entry.second.messages_received > 0; });
  };
  while (!landing()) std::this_thread::yield();
  const std::jthread closer([&] { group_[0].shutdown(); });
  call.result.wait();
  std::ranges::fill(target.bytes(), std::byte{'!'});
  group_[0].shutdown();
  EXPECT_EQ(contents(target).find_first_not_of('!'), std::string_view::npos);
}

}  // namespace
}  // namespace tensorway::rpc::test
