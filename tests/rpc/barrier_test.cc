#include <gmock/gmock.h>

#include <atomic>
#include <future>

#include "rpc/group.h"

namespace tensorway::rpc::test {
namespace {

using ::testing::AllOf;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::StartsWith;

/// Runs `action` on each of the agents at once, and gives the outcomes.
template <typename Action>
std::vector<std::string> on_each(Group& group, const std::vector<WorkerId>& ids, Action action) {
  std::vector<std::future<std::string>> running(ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) {
    running[i] = std::async(std::launch::async, [&, i] { return outcome([&] { action(group[ids[i]]); }); });
  }
  std::vector<std::string> outcomes(ids.size());
  for (std::size_t i = 0; i < ids.size(); ++i) outcomes[i] = running[i].get();
  return outcomes;
}

bool sync_within(Agent& agent, Clock::duration patience) {
  try {
    agent.sync(patience);
    return true;
  } catch (const TimedOut&) {
    return false;
  }
}

TEST(BarrierTest, SyncWaitsForAllThatEarlierMessagesSetOff) {
  constexpr int kHops = 12;
  std::atomic<int> handled = 0;
  Group group(4);
  for (Agent& agent : group) {
    // Passes the message on without waiting for it, by turns as a call and one way.
    const auto relay = [&agent, &handled](Message message, const WorkerInfo&) {
      message.payload.pop_back();
      const WorkerId next = (agent.self().id + 1) % 4;
      if (message.payload.size() % 2 == 1) {
        agent.call(next, {kAsk, message.payload, message.tensors});
      } else if (!message.payload.empty()) {
        agent.post(next, {kNote, message.payload, message.tensors});
      }
      ++handled;
      return Message{response_type(kAsk)};
    };
    agent.handle(kAsk, relay);
    agent.handle_one_way(kNote, relay);
  }
  group.start();
  for (int round = 1; round <= 10; ++round) {
    const Buffer tensor = tensor_of(noise(round % 2 == 0 ? 300'000 : 8, 1));
    const auto run = [&](Agent& agent) {
      agent.post(0, {kNote, std::string(kHops, '.'), {tensor}});
      agent.sync();
      EXPECT_EQ(handled, round * 4 * kHops);
    };
    EXPECT_THAT(on_each(group, {0, 1, 2, 3}, run), Each("ok"));
  }
}

TEST(BarrierTest, SyncEndsWhileAnotherThreadKeepsCalling) {
  Group group(2);
  group.start();
  std::atomic<bool> stop = false;
  auto caller = std::async(std::launch::async, [&] {
    // Always one call ahead, so that the worker is never without one.
    for (Future<Message> last = group[0].call(1, {kEcho}).result; !stop;)
      std::exchange(last, group[0].call(1, {kEcho}).result).get();
  });
  for (int round = 0; round < 10; ++round)
    EXPECT_THAT(on_each(group, {0, 1}, [](Agent& agent) { agent.sync(); }), Each("ok"));
  stop = true;
  caller.get();
}

TEST(BarrierTest, SyncTimesOutAndCanBeRepeated) {
  Group group(2);
  group.start();
  EXPECT_THAT(outcome([&] { group[1].sync(30ms); }), StartsWith("TimedOut"));
  EXPECT_THROW(group[1].sync({}, [] { throw std::logic_error("interrupted"); }), std::logic_error);
  EXPECT_THAT(on_each(group, {0, 1}, [](Agent& agent) { agent.sync(); }), Each("ok"));
  EXPECT_THAT(on_each(group, {0, 1}, [](Agent& agent) { agent.join(); }), Each("ok"));
}

TEST(BarrierTest, AbandonedBarriersDoNotLetALaterOneEndEarly) {
  Tally open;
  Group group(2);
  group[1].handle_one_way(kNote, [&](const Message&, const WorkerInfo&) { open.await(); });
  group.start();
  EXPECT_THROW(group[1].join({}, [] { throw std::logic_error("interrupted"); }), std::logic_error);
  // Behind the withdrawal of that report, on the same pipe.
  group[1].call(0, {kEcho}).result.get();
  for (int i = 0; i < 3; ++i) EXPECT_THAT(outcome([&] { group[0].sync(10ms); }), StartsWith("TimedOut"));

  group[0].post(1, {kNote});
  EXPECT_THAT(on_each(group, {0, 1}, [](Agent& agent) { agent.sync(100ms); }), Each(StartsWith("TimedOut")));
  open.add();
  EXPECT_THAT(on_each(group, {0, 1}, [](Agent& agent) { agent.sync(); }), Each("ok"));
}

TEST(BarrierTest, RepeatingAfterTimeOutsNeverPutsWorkersOutOfStep) {
  constexpr int kBarriers = 100;
  Group group(2);
  group.start();
  const auto run = [](Agent& agent) {
    for (int passed = 0; passed < kBarriers; ++passed) {
      // Time-outs that grow through every moment of a barrier.
      Clock::duration patience = agent.self().id == 0 ? 1h : std::chrono::microseconds(1 + passed);
      for (; !sync_within(agent, patience); patience *= 2) {
      }
    }
    agent.join();
  };
  EXPECT_THAT(on_each(group, {0, 1}, run), Each("ok"));
}

TEST(BarrierTest, AWorkerThatWasLateToListenIsNotLost) {
  const std::string late_url = "shm://late-" + std::to_string(getpid());
  Group group(1);
  group.workers.push_back({"late", 1, late_url});
  group.start();
  EXPECT_THAT(outcome([&] { group[0].sync(); }), StartsWith("PeerLost"));

  Agent late("late", builtin_registry(), Config::defaults(), {.url = late_url});
  late.start(group.workers);
  auto other = std::async(std::launch::async, [&] { return outcome([&] { late.sync(); }); });
  EXPECT_EQ(outcome([&] { group[0].sync(); }), "ok");
  EXPECT_EQ(other.get(), "ok");
}

TEST(BarrierTest, JoinServesUntilAllArriveAndFinishesChainsOfCallbacks) {
  std::atomic<int> links = 0;
  std::function<void()> next_link;
  Group group(3);
  group.start();
  next_link = [&] {
    group[2].call(links % 2, {kEcho}).result.on_done([&](const Future<Message>& done) {
      EXPECT_EQ(outcome(done.failure()), "ok");
      if (++links < 200) next_link();
    });
  };
  const auto run = [&](Agent& agent) {
    if (agent.self().id == 2) next_link();
    agent.join();
    agent.join();
  };
  EXPECT_THAT(on_each(group, {0, 1, 2}, run), Each("ok"));
  EXPECT_EQ(links, 200);
  EXPECT_THAT(outcome(group[0].call(1, {kEcho})), StartsWith("Closed"));
  EXPECT_THAT(outcome([&] { group[0].sync(); }), StartsWith("Closed"));
}

TEST(BarrierTest, SeveralThreadsMayJoinOneAgent) {
  Group group(2);
  group.start();
  EXPECT_THAT(on_each(group, {0, 0, 1, 1, 0}, [](Agent& agent) { agent.join(); }), Each("ok"));
}

TEST(BarrierTest, SurvivorsWaitForEachOtherAndThenNameTheLostWorker) {
  for (const WorkerId lost : {0, 1, 2}) {
    Group group(3);
    group.start();
    group[lost].shutdown();
    const WorkerId server = (lost + 1) % 3;
    const WorkerId client = (lost + 2) % 3;
    const auto run = [&](Agent& agent) {
      for (int i = 0; i < 100 && agent.self().id == client; ++i)
        ASSERT_EQ(outcome(agent.call(server, {kEcho})), "ok");
      agent.join();
    };
    EXPECT_THAT(on_each(group, {server, client}, run),
                Each(AllOf(StartsWith("PeerLost"), HasSubstr(group.workers[lost].name))));
  }
}

TEST(BarrierTest, SyncFailsIfAnotherWorkerJoinsInstead) {
  Group group(2);
  group.start();
  const auto run = [](Agent& agent) {
    if (agent.self().id == 1) {
      EXPECT_THAT(outcome([&] { agent.sync(); }), HasSubstr("\"w0\" is shutting down"));
    }
    agent.join();
  };
  EXPECT_THAT(on_each(group, {0, 1}, run), Each("ok"));
}

TEST(BarrierTest, AHandlerCannotWaitForItself) {
  Group group(1);
  group[0].handle(kAsk, [&](const Message& request, const WorkerInfo&) {
    return answer(request, outcome([&] { group[0].sync(); }));
  });
  group.start();
  EXPECT_THAT(group[0].call(0, {kAsk}).result.get().payload, StartsWith("InvalidArgument"));
}

}  // namespace
}  // namespace tensorway::rpc::test
