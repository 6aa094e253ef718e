#include <gmock/gmock.h>

#include <thread>

#include "rpc/group.h"

namespace tensorway::rpc::test {
namespace {

using ::testing::AllOf;
using ::testing::HasSubstr;
using ::testing::StartsWith;

auto is(const std::string& kind, const std::string& text) { return AllOf(StartsWith(kind), HasSubstr(text)); }

TEST(CallTest, PayloadsAndTensorsOfEverySizeComeBack) {
  Group group(2);
  group.start();
  const std::vector<std::size_t> sizes{0, 1, 4097, kMaxInlineBytes, kMaxInlineBytes + 1, 5 * kMiB + 3};
  for (const WorkerId to : {0, 1}) {
    for (const std::size_t payload : sizes) {
      Message request{kEcho, noise(payload, 1)};
      for (const std::size_t size : sizes) request.tensors.push_back(tensor_of(noise(size, size)));
      const Message response = group[0].call(to, request).result.get();
      EXPECT_EQ(response.type, response_type(kEcho));
      EXPECT_TRUE(response.payload == request.payload);
      ASSERT_EQ(response.tensors.size(), sizes.size());
      for (std::size_t i = 0; i < sizes.size(); ++i)
        EXPECT_TRUE(contents(response.tensors[i]) == contents(request.tensors[i]));
    }
  }
}

TEST(CallTest, HandlerKnowsItsCallerAndRunsOnAnAgentThread) {
  Group group(2);
  group[1].handle(kAsk,
                  [test = std::this_thread::get_id()](const Message& request, const WorkerInfo& caller) {
                    EXPECT_NE(std::this_thread::get_id(), test);
                    return answer(request, caller.name + "/" + std::to_string(request.id));
                  });
  group.start();
  for (const std::size_t from : {0, 1}) {
    const Message response = group[from].call(1, {kAsk}).result.get();
    EXPECT_EQ(response.payload, group[from].self().name + "/" + std::to_string(response.id));
  }
}

TEST(CallTest, WhateverGoesWrongInAHandlerFailsThatCallAlone) {
  Group group(2);
  group[1].handle(kAsk, [](const Message& request, const WorkerInfo&) -> Message {
    static char byte = 0;
    if (request.payload == "throw") throw TimedOut("größe {} %s");
    if (request.payload == "throw 3") throw 3;  // NOLINT(misc-throw-by-value-catch-by-reference)
    if (request.payload == "refuse") return Message::exception("not today");
    if (request.payload == "device")
      return {response_type(kAsk), "", {Buffer{&byte, 1, {}, {DeviceType::kCuda}}}};
    if (request.payload == "null") return {response_type(kAsk), "", {Buffer{nullptr, 8}}};
    return {MessageType::PYTHON_RET};
  });
  group[1].handle_async(kOther, [](const Message&, Responder&) {});
  group.start();
  const auto ask = [&](MessageType type, const char* what) {
    return outcome(group[0].call(1, {type, what}));
  };
  EXPECT_EQ(ask(kAsk, "throw"), "Remote: on worker \"w1\": größe {} %s");
  EXPECT_THAT(ask(kAsk, "throw 3"), is("Remote", "no std::exception"));
  EXPECT_THAT(ask(kAsk, "refuse"), is("Remote", "not today"));
  EXPECT_THAT(ask(kAsk, "null"), is("Remote", "no memory"));
  EXPECT_THAT(ask(kAsk, "device"), is("Remote", "a tensor on cuda:0"));
  EXPECT_THAT(ask(kAsk, "wrong type"), is("Remote", "PYTHON_RET instead of user_response(1)"));
  EXPECT_THAT(ask(kOther, ""), is("Remote", "without an answer"));
  EXPECT_THAT(ask(MessageType::RREF_USER_DELETE, ""), is("Remote", "no handler for RREF_USER_DELETE"));
  EXPECT_EQ(ask(kEcho, ""), "ok");
}

TEST(CallTest, UnhandledRequestReleasesItsTensors) {
  Group group(2);
  group.start();
  Message request{kAsk, "", {tensor_of(noise(2 * kMiB, 1))}};
  const std::weak_ptr<void> owner = request.tensors[0].owner;
  const PendingCall call = group[0].call(1, std::move(request));
  EXPECT_THAT(outcome(call), is("Remote", "no handler"));
  call.released.wait();
  EXPECT_TRUE(owner.expired());
}

TEST(CallTest, TimeOutIsOnTimeAndALateAnswerIsDropped) {
  std::optional<Responder> kept;
  Tally asked;
  Group group(2);
  group[1].handle_async(kAsk, [&](const Message&, Responder& responder) {
    kept = std::move(responder);
    asked.add();
  });
  group.start();
  const PendingCall call = group[0].call(1, {kAsk}, {.timeout = 20ms}, {.runs_late = true});
  EXPECT_THAT(outcome(call), is("TimedOut: RPC ran for more than", "w1"));
  asked.await();
  EXPECT_EQ(kept->caller().name, "w0");
  kept->respond({response_type(kAsk), "", {tensor_of(noise(2 * kMiB, 1))}}).wait();
  EXPECT_THAT(outcome(call), StartsWith("TimedOut"));
  EXPECT_EQ(outcome(group[0].call(1, {kEcho})), "ok");
}

TEST(CallTest, EarlyMessagesAreHeldUntilStart) {
  Group group(2);
  group[0].start(group.workers);
  const PendingCall call = group[0].call(1, {kAsk, noise(kMiB, 1)});
  // The second call's time-out shows that the pipe has had its chance to deliver the first.
  EXPECT_THAT(outcome(group[0].call(1, {kEcho}, {.timeout = 100ms})), StartsWith("TimedOut"));
  group[1].handle(kAsk, echo);
  group[1].start(group.workers);
  EXPECT_TRUE(call.result.get().payload == noise(kMiB, 1));
}

TEST(CallTest, AnEarlyPostIsHandledEvenIfItsSenderHasLeft) {
  Tally handled;
  Group group(2);
  group[1].handle_one_way(kNote, [&](const Message&, const WorkerInfo&) { handled.add(); });
  group[0].start(group.workers);
  EXPECT_EQ(outcome(group[0].post(1, {kNote})), "ok");
  group[0].shutdown();
  group[1].start(group.workers);
  handled.await();
}

TEST(CallTest, WorkersThatDialEachOtherAtOnceKeepTheirOrder) {
  constexpr std::size_t kCount = 300;
  std::array<std::vector<std::string>, 2> seen;
  Tally done;
  Group group(2);
  for (const WorkerId id : {0, 1}) {
    group[id].handle_one_way(kNote, [&, id](const Message& note, const WorkerInfo&) {
      seen[id].push_back(note.payload);
      done.add();
    });
  }
  group.start();
  std::vector<std::string> sent;
  for (std::size_t i = 0; i < kCount; ++i) {
    sent.push_back(std::to_string(i));
    for (const WorkerId id : {0, 1}) group[id].post(1 - id, {kNote, sent.back()}, {.lane = 1});
  }
  done.await(2 * kCount);
  EXPECT_EQ(seen[0], sent);
  EXPECT_EQ(seen[1], sent);
}

TEST(CallTest, ManyThreadsEachGetTheirOwnAnswers) {
  Group group(3);
  group.start();
  std::vector<std::jthread> threads;
  for (unsigned seed = 0; seed < 6; ++seed) {
    threads.emplace_back([&group, seed] {
      std::mt19937 random(seed);
      for (int i = 0; i < 200; ++i) {
        const std::string payload = noise(random() % 8 == 0 ? random() % 300'000 : random() % 100, random());
        ASSERT_TRUE(group[random() % 3].call(random() % 3, {kEcho, payload}).result.get().payload == payload);
      }
    });
  }
}

TEST(CallTest, ShutdownFailsCallsOnBothSides) {
  std::vector<Responder> kept;
  Tally asked;
  Group group(3, Config::defaults(), {.handler_threads = 1});
  group[1].handle_async(kAsk, [&](const Message&, Responder& responder) {
    kept.push_back(std::move(responder));
    asked.add();
  });
  group.start();
  const PendingCall first = group[0].call(1, {kAsk});
  const PendingCall second = group[2].call(1, {kAsk});
  asked.await(2);

  group[0].shutdown();
  EXPECT_THAT(outcome(first), is("Closed", "\"w0\" was shut down"));
  EXPECT_THAT(outcome(group[0].call(2, {kEcho})), StartsWith("Closed"));
  group[1].shutdown();
  EXPECT_THAT(outcome(second), is("PeerLost", "w1"));
  EXPECT_THAT(outcome(group[2].call(1, {kEcho})), is("PeerLost", "w1"));
  EXPECT_EQ(outcome(group[2].call(2, {kEcho})), "ok");
}

TEST(CallTest, AWorkerThatWasKnownIsCalledLostWhenItCannotBeDialledAgain) {
  Group group(2);
  group.start();
  ASSERT_EQ(outcome(group[0].call(1, {kEcho})), "ok");
  group[1].shutdown();
  // The first call may still take the old pipe. Later ones have to dial.
  for (int call = 0; call < 3; ++call)
    EXPECT_THAT(outcome(group[0].call(1, {kEcho})), is("PeerLost: peer lost: ", "w1"));
}

TEST(CallTest, AnswerSentJustBeforeShutdownArrives) {
  for (int round = 0; round < 20; ++round) {
    Group group(2);
    group[1].handle_async(kAsk, [&](const Message& request, Responder& responder) {
      responder.respond(answer(request, "last words"));
      group[1].shutdown();
    });
    group.start();
    EXPECT_EQ(group[0].call(1, {kAsk}).result.get().payload, "last words");
    group[1].shutdown();
  }
}

TEST(CallTest, ShutdownDropsHandlersAndResponsesOutliveTheAgent) {
  auto captured = std::make_shared<int>();
  const std::weak_ptr<int> watched = captured;
  Message response;
  {
    Group group(1);
    group[0].handle(kAsk, [captured = std::move(captured)](Message request, const WorkerInfo& caller) {
      return echo(std::move(request), caller);
    });
    group.start();
    response = group[0].call(0, {kAsk, "", {tensor_of(noise(3 * kMiB, 1))}}).result.get();
    group[0].shutdown();
    EXPECT_TRUE(watched.expired());
  }
  EXPECT_TRUE(contents(response.tensors.at(0)) == noise(3 * kMiB, 1));
}

TEST(CallTest, AnAddressThatChangedHandsIsNotCalled) {
  Group group(3);
  group.workers[1].url = group.workers[2].url;
  group.start();
  EXPECT_THAT(outcome(group[0].call(1, {kEcho})),
              is("PeerLost: cannot reach worker \"w1\"", "belongs to \"w2\""));
}

TEST(CallTest, AWorkerOfAnotherGroupIsRefused) {
  Group group(1);
  group.start();
  Agent stranger("stranger", builtin_registry(), Config::defaults());
  stranger.start({group.workers[0], {"stranger", 1, stranger.url()}});
  EXPECT_THAT(outcome(stranger.call(0, {kEcho})), StartsWith("PeerLost"));
}

TEST(CallTest, MistakesAreNamed) {
  const auto make = [](const std::string& name) {
    return outcome([&] { Agent(name, builtin_registry(), Config::defaults()); });
  };
  for (const std::string& name : {std::string(), std::string("a b"), std::string(128, 'a')}) {
    EXPECT_THAT(make(name), is("InvalidArgument", "Worker name must match"));
  }
  Group group(1);
  Agent& agent = group[0];
  EXPECT_THAT(outcome([&] { agent.call(0, {kEcho}); }), HasSubstr("call start first"));
  EXPECT_THAT(outcome([&] { agent.handle(kEcho, echo); }), HasSubstr("has a handler already"));
  EXPECT_THAT(outcome([&] { agent.handle(kNote, echo); }), HasSubstr("not a request type"));
  EXPECT_THAT(outcome([&] {
                agent.start({{"w0", 0, ""}, {"w0", 1, ""}});
              }),
              HasSubstr("\"w0\" is not unique"));
  EXPECT_THAT(outcome([&] { agent.start({{"w0", 4, ""}, {"w1", 4, ""}}); }), HasSubstr("4 is not unique"));
  EXPECT_THAT(outcome([&] { agent.start({{"w1", 0, ""}}); }), HasSubstr("lacks this one"));
  group.start();
  EXPECT_THAT(outcome([&] { agent.handle(kAsk, echo); }), HasSubstr("before start"));
  EXPECT_THAT(outcome([&] { agent.call(9, {kEcho}); }),
              HasSubstr("could not find destination worker with id 9"));
  EXPECT_THAT(outcome([&] { static_cast<void>(agent.worker("ps")); }), HasSubstr("the group has w0 (0)"));
  EXPECT_THAT(outcome([&] { agent.call(0, {kNote}); }), HasSubstr("not a request type"));
  EXPECT_THAT(outcome([&] { agent.post(0, {kEcho}); }), HasSubstr("not a one-way type"));
  EXPECT_THAT(outcome([&] {
                agent.call(0, {kEcho, "", std::vector<Buffer>(kMaxBuffers)});
              }),
              StartsWith("InvalidMessage"));
  Buffer on_device = tensor_of("x");
  on_device.device = {DeviceType::kCuda, 1};
  EXPECT_THAT(outcome([&] { agent.call(0, {kEcho, "", {on_device}}); }), HasSubstr("cuda:1"));
  EXPECT_EQ(outcome(agent.call(0, {kEcho})), "ok");
}

}  // namespace
}  // namespace tensorway::rpc::test
