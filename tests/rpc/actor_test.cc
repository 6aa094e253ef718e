// The agent's part of actors, streams and the status, without Python, so that ThreadSanitizer covers it.

#include <gmock/gmock.h>

#include <thread>

#include "rpc/group.h"
#include "tensorway/rpc/detail/actors.h"
#include "tensorway/rpc/detail/resumable_call.h"
#include "tensorway/rpc/detail/waiting.h"
#include "tensorway/rpc/status.h"

namespace tensorway::rpc::test {
namespace {

using detail::CallDetails;
using detail::ResumableCall;
using testing::HasSubstr;

constexpr MessageType kConstruct = user_request(10);
constexpr MessageType kAppend = user_request(11);
constexpr MessageType kCallSelf = user_request(12);
constexpr MessageType kNumbers = user_request(13);
constexpr MessageType kFillOwnQueue = user_request(14);

/// It has no lock, so a missing turn is a data race.
struct ActorLog final : Value {
  std::vector<std::pair<WorkerId, int>> entries;
};

ActorLog& log_of(const Reference& actor) { return dynamic_cast<ActorLog&>(*actor.value().get()); }

PendingCall call_method(const Reference& actor, Message request, const SendOptions& options = {},
                        bool streams = false) {
  request.references = {actor};
  return actor.agent().call(actor.owner().id, std::move(request), options,
                            {.details = {.function = "method",
                                         .role = CallDetails::Role::kMethod,
                                         .actor = actor.id(),
                                         .streams = streams}});
}

/// Calls its own actor until that is refused. The refused thread then stalls, as on a busy machine.
Message fill_own_queue(const Message& request, const WorkerInfo& /*caller*/) {
  const Reference& actor = request.references.back();
  const SendOptions stalling{.wait_for_room = [](const Future<void>& room) {
    std::this_thread::sleep_for(350ms);
    room.wait();
  }};
  for (int number = 0;; ++number) {
    const PendingCall call = call_method(actor, {kAppend, std::to_string(number)}, stalling);
    if (call.result.done()) return answer(request, outcome(call));
    // The pipe's credit comes back ahead of this answer, so only the actor's queue fills.
    actor.agent().call(actor.owner().id, {kEcho}).result.wait();
  }
}

/// Streams the numbers below a limit, every tenth with a tensor that needs a channel.
class Counter : public std::enable_shared_from_this<Counter> {
 public:
  Counter(const Message& request, Responder& responder)
      : actor_(request.references.back()),
        limit_(std::stoi(request.payload)),
        call_(responder, ResumableCall::On::kHandlerThreads),
        responder_(std::move(responder)) {}

  void resume() {
    Future<void> room;
    {
      const detail::CallScope::Step step(call_);
      for (; !room.valid() && next_ < limit_ && !call_.abandoned(); ++next_) {
        log_of(actor_).entries.emplace_back(0, next_);
        room = call_.send_item({response_type(kNumbers),
                                std::to_string(next_),
                                {tensor_of(noise(next_ % 10 == 0 ? 100'000 : 1, 1))}});
      }
    }
    if (room.valid())
      return room.on_done([self = shared_from_this()](const auto& /*room*/) { self->resume(); });
    responder_.respond({response_type(kNumbers)});
    call_.end_turn();
  }

 private:
  const Reference actor_;
  const int limit_;
  int next_ = 0;
  ResumableCall call_;
  Responder responder_;
};

std::optional<Message> next_item(const PendingCall& stream) {
  for (;;) {
    detail::ItemStream::Next next = stream.items.next();
    if (!next.ready.valid()) return std::move(next.item);
    next.ready.wait();
  }
}

class ActorsTest : public testing::Test {
 protected:
  explicit ActorsTest(const Config& config = Config::defaults()) : group_(3, config) {
    for (Agent& agent : group_) {
      agent.handle(kConstruct, [](const Message& request, const WorkerInfo& /*caller*/) {
        request.references.back().set_value(std::make_shared<ActorLog>());
        return answer(request);
      });
      agent.handle(kAppend, [](const Message& request, const WorkerInfo& caller) {
        log_of(request.references.back()).entries.emplace_back(caller.id, std::stoi(request.payload));
        return answer(request);
      });
      agent.handle(kCallSelf, [](const Message& request, const WorkerInfo& /*caller*/) {
        const PendingCall inner = call_method(request.references.back(), {kAppend, "0"});
        const detail::Waiting waiting(request.references.back().agent(), inner.id);
        return answer(request, outcome(inner));
      });
      agent.handle(kFillOwnQueue, fill_own_queue);
      agent.handle_async(kNumbers, [](const Message& request, Responder& responder) {
        std::make_shared<Counter>(request, responder)->resume();
      });
      agent.handle(kAsk, [&agent](const Message& request, const WorkerInfo& /*caller*/) {
        return Message{.type = response_type(kAsk),
                       .references = {*detail::find_actor(agent, request.payload)}};
      });
    }
    group_.start();
    const Reference actor = detail::reserve_actor(group_[0], 1);
    group_[0].call(1, {.type = kConstruct, .references = {actor}}, {},
                   {.details = {"Log", CallDetails::Role::kConstructor, actor.id(), "log"}});
    detail::confirm_actor_name(actor, "log", {}, nullptr);
  }

  Reference actor_on(WorkerId worker) {
    return group_[worker].call(1, {kAsk, "log"}).result.get().references.at(0);
  }

  Group group_;
};

TEST_F(ActorsTest, CallsKeepTheirOrderThroughTimeOutsAndCancellations) {
  constexpr int kCalls = 300;
  std::array<std::vector<int>, 3> succeeded;
  const auto run = [&](WorkerId worker) {
    const Reference actor = actor_on(worker);
    std::mt19937 random(worker);
    std::vector<PendingCall> calls;
    for (int number = 0; number < kCalls; ++number) {
      const Timeout timeout =
          random() % 8 == 0 ? Timeout(std::chrono::microseconds(random() % 3000)) : Timeout();
      calls.push_back(call_method(
          actor, {kAppend, std::to_string(number), {tensor_of(noise(random() % 4 == 0 ? kMiB / 4 : 8, 1))}},
          {.timeout = timeout}));
      if (random() % 8 == 0) group_[worker].cancel(calls[random() % calls.size()]);
      if (random() % 64 == 0) group_status(group_[worker], 60s);
    }
    for (int number = 0; number < kCalls; ++number) {
      if (!calls[number].result.failure()) succeeded.at(worker).push_back(number);
    }
    EXPECT_EQ(outcome(call_method(actor, {kAppend, std::to_string(kCalls)})), "ok");
  };
  { const std::array threads{std::jthread(run, 0), std::jthread(run, 1), std::jthread(run, 2)}; }
  std::array<std::vector<int>, 3> ran;
  for (const auto& [caller, number] : log_of(actor_on(1)).entries) ran.at(caller).push_back(number);
  for (WorkerId worker = 0; worker < 3; ++worker) {
    EXPECT_TRUE(std::ranges::is_sorted(ran.at(worker)));
    EXPECT_TRUE(std::ranges::includes(ran.at(worker), succeeded.at(worker)));
    EXPECT_GT(succeeded.at(worker).size(), kCalls / 2);
  }
}

TEST_F(ActorsTest, AStreamKeepsItsOrderAndTheTurnUntilItEndsOrIsClosed) {
  const Reference actor = actor_on(0);
  const PendingCall whole = call_method(actor, {kNumbers, "1000"}, {}, /*streams=*/true);
  const PendingCall endless = call_method(actor, {kNumbers, "1000000000"}, {}, /*streams=*/true);
  const PendingCall after = call_method(actor, {kAppend, "-1"});
  for (int number = 0; number < 1000; ++number) ASSERT_EQ(next_item(whole)->payload, std::to_string(number));
  EXPECT_FALSE(next_item(whole));
  EXPECT_EQ(outcome(whole), "ok");

  EXPECT_EQ(next_item(endless)->payload, "0");
  EXPECT_FALSE(after.result.done());
  endless.items.close();
  EXPECT_EQ(outcome(after), "ok");
  EXPECT_EQ(outcome(endless), "Cancelled: the stream was closed");
  const auto& entries = log_of(actor_on(1)).entries;
  EXPECT_LE(entries.size(), 1001 + detail::ItemStream::kWindowItems);
  EXPECT_EQ(entries.back().second, -1);
}

TEST_F(ActorsTest, AMethodThatWaitsForItsActorGetsTheChain) {
  EXPECT_THAT(call_method(actor_on(2), {kCallSelf}).result.get().payload,
              HasSubstr(R"(deadlock: Log.method on "w1" waits for Log.method on "w1", whose actor is busy)"));
}

class ActorsWithShortQueuesTest : public ActorsTest {
 protected:
  static constexpr std::size_t kQueue = 64;

  ActorsWithShortQueuesTest() : ActorsTest(with_short_queues()) {}

  static Config with_short_queues() {
    Config config = Config::defaults();
    config.max_queued_messages = kQueue;
    return config;
  }
};

TEST_F(ActorsWithShortQueuesTest, ARefusedCallIsNotTakenForAWaitThatDeadlocks) {
  EXPECT_THAT(call_method(actor_on(0), {kFillOwnQueue}).result.get().payload,
              HasSubstr("actor's queue is full"));
  const Reference own = actor_on(1);
  ASSERT_EQ(outcome(call_method(own, {kAppend, "-1"})), "ok");
  EXPECT_EQ(log_of(own).entries.size(), kQueue + 1);
}

TEST_F(ActorsTest, TheStatusShowsQueuedCallsToOutsidersAndAShutdownEndsThem) {
  const Reference actor = actor_on(0);
  const PendingCall unread = call_method(actor, {kNumbers, "1000"}, {}, /*streams=*/true);
  ASSERT_TRUE(next_item(unread));
  std::vector<PendingCall> queued(5000);
  for (PendingCall& call : queued) call = call_method(actor, {kAppend, "0"});
  // Its answer follows the requests.
  group_[0].call(1, {kEcho}).result.get();
  EXPECT_THAT(format_status(group_status(group_[2].url(), builtin_registry(), Config::defaults(), 60s)),
              HasSubstr(R"(Log.method from "w0", waits for its actor, busy with Log.method from "w0")"));
  group_[1].shutdown();
  EXPECT_THAT(outcome(queued.back()), HasSubstr("has shut down"));
  EXPECT_THAT(outcome(unread), HasSubstr("has shut down"));
}

}  // namespace
}  // namespace tensorway::rpc::test
