// Handler threads, lanes and back-pressure.

#include <gmock/gmock.h>

#include <atomic>
#include <future>
#include <numeric>
#include <thread>

#include "rpc/group.h"

namespace tensorway::rpc::test {
namespace {

using ::testing::StartsWith;

std::uint64_t bytes_fetched(const Agent& agent, WorkerId from) {
  const std::vector<ChannelUse> channels = agent.pipe_info(from).value().channels;
  return std::accumulate(channels.begin(), channels.end(), std::uint64_t{0},
                         [](std::uint64_t sum, const ChannelUse& use) { return sum + use.bytes_received; });
}

/// A handler that stalls until it is let go.
struct Stall {
  Handler handler() {
    return [this](const Message& request, const WorkerInfo&) {
      entered.add();
      open.await();
      return answer(request);
    };
  }
  Tally entered;
  Tally open;
};

TEST(FlowTest, CallsNestDeeperThanThereAreThreads) {
  // Both ways of waiting: ours, and one that the agent cannot see, as on a future of PyTorch's.
  for (const bool foreign_wait : {false, true}) {
    Group group(2, Config::defaults(), {.handler_threads = 1});
    for (Agent& agent : group) {
      agent.handle(kAsk, [&agent, foreign_wait](const Message& request, const WorkerInfo& caller) {
        if (request.payload.empty()) return answer(request);
        const Future<Message> inner = agent.call(caller.id, {kAsk, request.payload.substr(1)}).result;
        if (foreign_wait) {
          auto done = std::make_shared<Tally>();
          inner.on_done([done](const Future<Message>&) { done->add(); });
          done->await();
        }
        return answer(request, inner.get().payload + "+");
      });
    }
    group.start();
    std::vector<Future<Message>> calls(8);
    for (Future<Message>& call : calls) call = group[0].call(1, {kAsk, "......"}).result;
    for (const Future<Message>& call : calls) EXPECT_EQ(call.get().payload, "++++++");
  }
}

TEST(FlowTest, SlowHandlersRunSideBySideUpToTheLimit) {
  Stall stall;
  Group group(2, Config::defaults(), {.handler_threads = 3});
  group[1].handle(kAsk, stall.handler());
  group.start();
  // Short calls first, so that the agent expects the next ones to be short too.
  for (int i = 0; i < 50; ++i) group[0].call(1, {kEcho}).result.get();
  std::vector<PendingCall> calls(10);
  for (PendingCall& call : calls) call = group[0].call(1, {kAsk});
  stall.entered.await(3);
  // The stalled worker still makes calls, and this one's answer comes behind all ten requests.
  EXPECT_EQ(outcome(group[1].call(0, {kEcho})), "ok");
  EXPECT_EQ(stall.entered.count(), 3U);
  stall.open.add();
  for (const PendingCall& call : calls) EXPECT_EQ(outcome(call), "ok");
}

TEST(FlowTest, AStalledWorkerFetchesNoMoreThanItsWindow) {
  Config config = Config::defaults();
  config.receive_window = 5 * kMiB;
  Stall stall;
  Group group(2, config, {.handler_threads = 1});
  group[1].handle(kAsk, stall.handler());
  group.start();
  const Buffer tensor = tensor_of(noise(2 * kMiB, 1));
  std::vector<PendingCall> calls(20);
  for (PendingCall& call : calls) call = group[0].call(1, {kAsk, "", {tensor}});
  stall.entered.await();
  calls[2].released.wait();

  // Neither a reply nor a smaller request waits for the window.
  const Buffer reply = tensor_of(noise(6 * kMiB, 2));
  EXPECT_EQ(outcome(group[1].call(0, {kEcho, "", {reply}})), "ok");
  const PendingCall smaller = group[0].call(1, {kAsk, "", {tensor_of(noise(kMiB, 3))}});
  smaller.released.wait();

  // One is with its handler, and two fit the window.
  EXPECT_EQ(bytes_fetched(group[1], 0), 3 * tensor.size + reply.size + kMiB);
  EXPECT_FALSE(calls[3].released.done());
  stall.open.add();
  for (const PendingCall& call : calls) EXPECT_EQ(outcome(call), "ok");
  EXPECT_EQ(outcome(smaller), "ok");
}

TEST(FlowTest, AMessageLargerThanTheWindowIsAdmittedAlone) {
  Config config = Config::defaults();
  config.receive_window = 1;
  Group group(2, config);
  group.start();
  std::vector<Future<Message>> calls;
  for (unsigned i = 0; i < 4; ++i)
    calls.push_back(group[0].call(1, {kEcho, noise(2 * kMiB, i)}, {.lane = i % 2}).result);
  for (unsigned i = 0; i < 4; ++i) EXPECT_TRUE(calls[i].get().payload == noise(2 * kMiB, i));
}

TEST(FlowTest, AFullQueueMakesUsersWaitAndOverloadsHandlers) {
  Config config = Config::defaults();
  config.max_queued_messages = 4;
  Stall stall;
  Group group(2, config, {.handler_threads = 1});
  group[1].handle(kAsk, stall.handler());
  group[0].handle(kOther, [&](const Message& request, const WorkerInfo&) {
    return answer(request, outcome(group[0].call(1, {kEcho})));
  });
  group.start();

  std::vector<PendingCall> calls;
  do {
    calls.push_back(group[0].call(1, {kAsk}));
    stall.entered.await();
  } while (calls.size() < 4);
  // The first one's credit is saved up until a message that asks for it is dispatched.
  EXPECT_THAT(outcome(group[0].call(1, {kEcho}, {.timeout = 30ms})),
              StartsWith("TimedOut: timed out waiting for room"));
  EXPECT_THAT(group[0].call(0, {kOther}).result.get().payload, StartsWith("Overloaded"));
  // It returns while the queue is still full.
  calls.push_back(group[0].call(1, {kEcho}, {}, {.urgent = true}));

  auto waiting = std::async(std::launch::async, [&] { return outcome(group[0].call(1, {kEcho})); });
  stall.open.add();
  EXPECT_EQ(waiting.get(), "ok");
  for (const PendingCall& call : calls) EXPECT_EQ(outcome(call), "ok");
}

TEST(FlowTest, LanesRunInOrderAndOneAtATime) {
  constexpr unsigned kLanes = 3;
  constexpr unsigned kCount = 150;
  struct Seen {
    std::vector<std::string> payloads;
    std::atomic<int> running = 0;
  };
  std::array<Seen, kLanes> seen;
  Config config = Config::defaults();
  config.receive_window = 2 * kMiB;
  Group group(2, config);
  const auto record = [&seen](const Message& message, const WorkerInfo&) {
    Seen& lane = seen.at(message.payload.front() - '0');
    EXPECT_EQ(++lane.running, 1);
    lane.payloads.push_back(message.payload);
    std::this_thread::yield();
    --lane.running;
  };
  group[1].handle_one_way(kNote, record);
  group[1].handle(kAsk, [record](const Message& request, const WorkerInfo& caller) {
    record(request, caller);
    return answer(request);
  });
  group.start();

  std::mt19937 random(7);
  const std::array tensors{tensor_of(""), tensor_of(noise(200'000, 1)), tensor_of(noise(3 * kMiB, 2))};
  std::array<std::vector<std::string>, kLanes> sent;
  std::vector<PendingCall> last;
  for (unsigned i = 0; i < kCount; ++i) {
    const unsigned lane = i + kLanes < kCount ? random() % kLanes : i % kLanes;
    const std::string& payload = sent[lane].emplace_back(std::to_string(lane) + ":" + std::to_string(i));
    const Buffer& tensor = tensors[random() % tensors.size()];
    if (i + kLanes < kCount) {
      group[0].post(1, {kNote, payload, {tensor}}, {.lane = lane + 1});
    } else {
      last.push_back(group[0].call(1, {kAsk, payload, {tensor}}, {.lane = lane + 1}));
    }
  }
  for (const PendingCall& call : last) EXPECT_EQ(outcome(call), "ok");
  for (unsigned lane = 0; lane < kLanes; ++lane) EXPECT_EQ(seen[lane].payloads, sent[lane]);
}

TEST(FlowTest, ALaneNeverRunsPastALostOneWayMessage) {
  // Every tensor goes to a device that the callee does not have.
  Group group(2, Config::defaults(), [](WorkerId id) {
    AgentOptions options;
    if (id == 0) options.device_maps["w1"][Device()] = {DeviceType::kCuda, 0};
    return options;
  });
  group[1].handle_one_way(kNote, [](const Message&, const WorkerInfo&) { ADD_FAILURE(); });
  group.start();
  const Buffer unroutable = tensor_of("x");
  // The caller of a request hears of its loss, and decides for itself.
  EXPECT_THAT(outcome(group[0].call(1, {kEcho, "", {unroutable}}, {.lane = 1})),
              ::testing::HasSubstr("cuda:0"));
  EXPECT_EQ(outcome(group[0].call(1, {kEcho}, {.lane = 1})), "ok");

  group[0].post(1, {kNote, "", {unroutable}}, {.lane = 1});
  for (int i = 0; i < 2; ++i) {
    EXPECT_THAT(outcome(group[0].call(1, {kEcho}, {.lane = 1})),
                ::testing::HasSubstr("earlier message of its lane was lost"));
  }
  EXPECT_EQ(outcome(group[0].call(1, {kEcho}, {.lane = 2})), "ok");
}

TEST(FlowTest, ABurstOfNestingCallsStartsABoundedNumberOfThreads) {
  std::atomic<int> running = 0;
  std::atomic<int> most = 0;
  Group group(1);
  group[0].handle(kAsk, [&](const Message& request, const WorkerInfo&) {
    const int now = ++running;
    for (int seen = most; seen < now && !most.compare_exchange_weak(seen, now);) {
    }
    group[0].call(0, {kEcho}).result.get();
    --running;
    return answer(request);
  });
  group.start();
  std::vector<PendingCall> calls(1500);
  for (PendingCall& call : calls) call = group[0].call(0, {kAsk});
  for (const PendingCall& call : calls) ASSERT_EQ(outcome(call), "ok");
  EXPECT_LT(most, 1100);
}

TEST(FlowTest, AStalledLaneHoldsUpNothingElse) {
  Config config = Config::defaults();
  config.receive_window = kMiB;
  const Message large{kEcho, noise(2 * kMiB, 1)};
  Stall stall;
  Group group(2, config);
  group[1].handle(kAsk, stall.handler());
  group.start();
  const PendingCall stalled = group[0].call(1, {kAsk}, {.lane = 1});
  const PendingCall behind = group[0].call(1, large, {.lane = 1});
  EXPECT_EQ(outcome(group[0].call(1, large, {.lane = 2})), "ok");
  EXPECT_EQ(outcome(group[0].call(1, large)), "ok");
  EXPECT_FALSE(behind.result.done());
  stall.open.add();
  EXPECT_EQ(outcome(stalled), "ok");
  EXPECT_EQ(outcome(behind), "ok");
}

}  // namespace
}  // namespace tensorway::rpc::test
