// What a worker keeps for all of its callers together.

#include <gmock/gmock.h>

#include <thread>

#include "rpc/group.h"

namespace tensorway::rpc::test {
namespace {

constexpr WorkerId kClients = 12;

std::uint64_t fetched_by(const Agent& agent) {
  std::uint64_t bytes = 0;
  for (const PeerMetrics& peer : agent.context().metrics()) {
    for (const auto& [name, channel] : peer.channels) bytes += channel.bytes_received;
  }
  return bytes;
}

/// A server, w0, whose one handler stalls, and its clients.
class BudgetTest : public testing::Test {
 protected:
  static Config config() {
    Config config = Config::defaults();
    config.receive_window = 2 * kMiB;
    config.channels = {"local"};
    return config;
  }

  BudgetTest() {
    group_[0].handle(kAsk, [this](const Message& request, const WorkerInfo&) {
      entered_.add();
      open_.await();
      return answer(request);
    });
    group_.start();
    // Opens the channels, so that no fetch has to wait for one.
    for (WorkerId client = 1; client <= kClients; ++client)
      group_[client].call(0, {kEcho, "", {tensor_}}).result.get();
    before_ = fetched_by(group_[0]);
    calls_.push_back(group_[1].call(0, {kAsk}));
    entered_.await();
  }

  /// In tensors, once the server has begun `expected` fetches and has heard of every call so far.
  std::uint64_t fetched(std::uint64_t expected) {
    const auto count = [this] { return (fetched_by(group_[0]) - before_) / tensor_.size; };
    // A fetch counts once its memory has been allocated, which later messages do not wait for.
    for (const auto end = Clock::now() + 60s; count() < expected && Clock::now() < end;)
      std::this_thread::yield();
    for (WorkerId client = 1; client <= kClients; ++client) group_[0].call(client, {kEcho}).result.get();
    return count();
  }

  void finish() {
    open_.add();
    for (const PendingCall& call : calls_) EXPECT_EQ(outcome(call), "ok");
  }

  Tally entered_;
  Tally open_;
  Group group_{1 + kClients, config(), {.handler_threads = 1}};
  const Buffer tensor_ = tensor_of(noise(2 * kMiB, 1));
  std::uint64_t before_ = 0;
  std::vector<PendingCall> calls_;
};

TEST_F(BudgetTest, ManyClientsShareFourWindows) {
  for (WorkerId client = 1; client <= kClients; ++client) {
    for (int i = 0; i < 2; ++i) calls_.push_back(group_[client].call(0, {kAsk, "", {tensor_}}));
  }
  EXPECT_EQ(fetched(4), 4U);
  finish();
}

TEST_F(BudgetTest, SoDoManyLanesAndNoneIsLeftOut) {
  for (WorkerId client = 1; client <= kClients; ++client) {
    for (Lane lane = 1; lane <= 2; ++lane) {
      calls_.push_back(group_[client].call(0, {kAsk}, {.lane = lane}));
      calls_.push_back(group_[client].call(0, {kAsk, "", {tensor_}}, {.lane = lane}));
      calls_.push_back(group_[client].call(0, {kAsk, "", {tensor_}}, {.lane = lane + 2}));
    }
  }
  // Four that are behind others of their lanes, and four that are not.
  EXPECT_EQ(fetched(8), 8U);
  finish();
}

TEST_F(BudgetTest, ACancelledRequestIsNotFetched) {
  for (const Lane lane : {kNoLane, Lane{1}}) {
    calls_.push_back(group_[2].call(0, {kAsk, "", {tensor_}}, {.lane = lane}));
    const PendingCall unwanted = group_[2].call(0, {kAsk, "", {tensor_}}, {.lane = lane});
    calls_.push_back(group_[2].call(0, {kAsk}, {.lane = lane}));
    EXPECT_TRUE(group_[2].cancel(unwanted).get());
    unwanted.released.wait();
  }
  finish();
  EXPECT_EQ(fetched(2), 2U);
}

}  // namespace
}  // namespace tensorway::rpc::test
