// Open groups, with every agent in this process.

#include <gmock/gmock.h>

#include <future>

#include "rpc/news.h"

namespace tensorway::rpc::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;

TEST(MembershipTest, OneContactIntroducesANewcomerToAll) {
  News news;
  Agent first = open_agent("first", 5, [&](Agent& agent) { news.follow(agent); });
  EXPECT_THAT(outcome([&] { static_cast<void>(first.worker("third")); }), StartsWith("InvalidArgument"));
  Agent second = open_agent("second", 1);
  second.introduce({first.url()});
  Agent third = open_agent("third", 9);
  third.introduce({second.url()});

  for (Agent* from : {&first, &second, &third}) {
    EXPECT_THAT(names_in(*from), ElementsAre("second", "first", "third"));
    for (const WorkerInfo& to : from->workers()) EXPECT_EQ(outcome(from->call(to.id, {kEcho})), "ok");
  }
  EXPECT_EQ(news.next(), "second joined 1");
  EXPECT_EQ(news.next(), "third joined 1");
}

TEST(MembershipTest, NewcomersThatComeAtOnceByDifferentContactsAllMeet) {
  constexpr WorkerId kSize = 8;
  std::vector<Agent> agents;
  agents.reserve(kSize);
  for (WorkerId id = 0; id < kSize; ++id) agents.push_back(open_agent("w" + std::to_string(id), id));
  agents[1].introduce({agents[0].url()});
  std::vector<std::future<void>> coming;
  for (WorkerId id = 2; id < kSize; ++id)
    coming.push_back(
        std::async(std::launch::async, [&, id] { agents[id].introduce({agents[id % 2].url()}); }));
  for (auto& one : coming) one.get();
  for (const Agent& agent : agents) EXPECT_EQ(agent.workers().size(), kSize);
}

TEST(MembershipTest, ANameComesBackAsANewIncarnation) {
  News news;
  Agent server = open_agent("server", 0, [&](Agent& agent) { news.follow(agent); });
  Agent client = open_agent("client", 1);
  client.introduce({server.url()});
  const WorkerInfo& old = server.worker("client");
  const std::uint64_t incarnation = news.next_event().incarnation;
  client.join();
  EXPECT_THAT(outcome(server.call(1, {kEcho})),
              AllOf(StartsWith("PeerLost"), HasSubstr("\"client\" has left")));
  EXPECT_EQ(news.next(), "client left 1");
  EXPECT_THAT(names_in(server), ElementsAre("server"));

  client = open_agent("client", 2);
  client.introduce({server.url()});
  const MemberEvent event = news.next_event();
  EXPECT_EQ(event.change, MemberEvent::Change::kRestarted);
  EXPECT_EQ(event.epoch, 2U);
  EXPECT_NE(event.incarnation, incarnation);
  EXPECT_EQ(outcome(server.call(server.worker("client").id, {kEcho})), "ok");
  EXPECT_EQ(old.id, 1U);
  EXPECT_THROW(server.call(1, {kEcho}), InvalidArgument);
}

TEST(MembershipTest, ALivingMemberKeepsItsNameAndId) {
  Agent server = open_agent("server", 0);
  Agent client = open_agent("client", 1);
  client.introduce({server.url()});
  const auto entering = [&](const std::string& name, WorkerId id) {
    return outcome([&] { open_agent(name, id).introduce({server.url()}); });
  };
  const auto refused = [](const std::string& what) {
    return AllOf(StartsWith("InvalidArgument"), HasSubstr(what + " is not unique"));
  };
  EXPECT_THAT(entering("client", 2), refused("\"client\""));
  EXPECT_THAT(entering("server", 2), refused("\"server\""));
  EXPECT_THAT(entering("other", 1), refused("id 1"));
  EXPECT_THAT(entering("other", 0), refused("id 0"));
  EXPECT_EQ(outcome(server.call(1, {kEcho})), "ok");
  EXPECT_EQ(server.worker("client").url, client.url());
}

TEST(MembershipTest, AnIntroductionSaysWhyNobodyAnswered) {
  const std::string dead = "shm://nobody-" + std::to_string(getpid());
  Config other = Config::defaults();
  other.secret = "another job's";
  const Agent stranger = open_agent("stranger", 1, {}, other);
  const Agent server = open_agent("server", 0);
  Group fixed(1);
  fixed.start();

  Agent agent = open_agent("agent", 2);
  EXPECT_THAT(outcome([&] { agent.introduce({dead}); }), AllOf(StartsWith("PeerLost"), HasSubstr(dead)));
  EXPECT_THAT(outcome([&] { agent.introduce({dead, stranger.url()}); }), HasSubstr("different secrets"));
  EXPECT_THAT(outcome([&] { agent.introduce({fixed[0].url()}); }), HasSubstr("statically and dynamically"));
  EXPECT_THAT(outcome([&] { agent.introduce({"nonsense"}); }), HasSubstr("is not a URL"));
  EXPECT_THAT(outcome([&] { fixed[0].introduce({server.url()}); }), HasSubstr("only an open group"));
  EXPECT_THAT(outcome([&] { agent.sync(); }), HasSubstr("has no barrier"));
  const Agent unstarted("unstarted", builtin_registry(), Config::defaults());
  EXPECT_THAT(outcome([&] { agent.introduce({unstarted.url()}, 20ms); }), StartsWith("TimedOut"));
  EXPECT_EQ(outcome([&] { agent.introduce({dead, server.url()}); }), "ok");
}

TEST(MembershipTest, ANewcomerThatReachedNobodyFindsTheGroupLater) {
  const AgentOptions address{.url = "shm://late-" + std::to_string(getpid())};
  Config config = Config::defaults();
  config.peer_timeout = 2s;
  News news;
  const auto follow = [&](Agent& agent) { news.follow(agent); };
  Agent newcomer = open_agent("newcomer", 1, follow, config);
  EXPECT_THROW(newcomer.introduce({address.url}), PeerLost);
  Agent member("member", builtin_registry(), Config::defaults(), address);
  member.start_open(0);
  EXPECT_EQ(news.next(), "member joined 1");
}

TEST(MembershipTest, AWorkerWhoseLeavingIsInterruptedCanBeCalledAgain) {
  Tally open;
  Agent server = open_agent("server", 0, [&](Agent& agent) {
    agent.handle_one_way(kNote, [&](const Message&, const WorkerInfo&) { open.await(); });
  });
  Agent client = open_agent("client", 1);
  client.introduce({server.url()});
  // The server's consent waits for this.
  client.post(0, {kNote});
  static Agent* watched = nullptr;
  watched = &server;
  const InterruptCheck once_it_is_gone = [] {
    if (watched->workers().size() == 1) throw std::logic_error("interrupted");
  };
  EXPECT_THROW(client.join({}, once_it_is_gone), std::logic_error);
  open.add();
  // Behind the withdrawal, on the same pipe.
  EXPECT_EQ(outcome(client.call(0, {kEcho})), "ok");
  EXPECT_EQ(outcome(server.call(1, {kEcho})), "ok");
}

TEST(MembershipTest, LeavingFinishesCallsBothWaysAndPosts) {
  const std::string bulk = noise(8 * kMiB, 1);
  std::atomic<int> noted = 0;
  Tally asked;
  Agent* server_of_handler = nullptr;
  Agent server = open_agent("server", 0, [&](Agent& agent) {
    agent.handle(kOther, [&](const Message& request, const WorkerInfo& caller) {
      return answer(request, outcome(server_of_handler->call(caller.id, {kEcho})));
    });
    agent.handle_one_way(
        kNote, [&](const Message& note, const WorkerInfo&) { noted += note.payload == bulk ? 1 : 0; });
  });
  server_of_handler = &server;
  Agent client = open_agent("client", 1, [&](Agent& agent) {
    agent.handle(kAsk, [&](const Message& request, const WorkerInfo&) {
      asked.add();
      return answer(request, bulk);
    });
  });
  client.introduce({server.url()});

  const auto incoming = server.call(1, {kAsk});
  asked.await();
  const auto calling_back = client.call(0, {kOther});
  for (int i = 0; i < 3; ++i) client.post(0, {kNote, bulk});
  client.join();
  EXPECT_EQ(noted, 3);
  EXPECT_EQ(calling_back.result.get().payload, "ok");
  EXPECT_TRUE(incoming.result.get().payload == bulk);
}

TEST(MembershipTest, LeavingEndsWhileOthersKeepCallingAndDropsNoCall) {
  std::atomic<int> handled = 0;
  Tally begun;
  Agent server = open_agent("server", 0, [&](Agent& agent) {
    agent.handle(kAsk, [&](const Message& request, const WorkerInfo&) {
      ++handled;
      begun.add();
      return answer(request);
    });
  });
  Agent client = open_agent("client", 1);
  client.introduce({server.url()});
  auto calling = std::async(std::launch::async, [&] {
    int answered = 0;
    // Always one call ahead, so that the server is never without one.
    for (auto last = client.call(0, {kAsk}); outcome(last) == "ok"; ++answered) last = client.call(0, {kAsk});
    return answered;
  });
  begun.await(100);
  server.join();
  EXPECT_EQ(calling.get(), handled);
}

TEST(MembershipTest, MembersMayLeaveAtTheSameTime) {
  Agent first = open_agent("first", 0);
  Agent second = open_agent("second", 1);
  second.introduce({first.url()});
  auto other = std::async(std::launch::async, [&] { return outcome([&] { first.join(); }); });
  EXPECT_EQ(outcome([&] { second.join(); }), "ok");
  EXPECT_EQ(other.get(), "ok");
}

TEST(MembershipTest, ACallbackThatThrowsStillGetsTheNextEvent) {
  Tally events;
  Agent server = open_agent("server", 0, [&](Agent& agent) {
    agent.on_member_change([&](const MemberEvent&) {
      events.add();
      throw std::runtime_error("as this test means it to");
    });
  });
  EXPECT_THROW(server.on_member_change([](const MemberEvent&) {}), InvalidArgument);
  open_agent("client", 1).introduce({server.url()});
  events.await(2);
}

TEST(MembershipTest, AFixedGroupReportsARestartAtTheSameAddress) {
  const AgentOptions address{.url = "shm://restart-" + std::to_string(getpid())};
  News news;
  Group group(1);
  news.follow(group[0]);
  group.workers.push_back({"w1", 1, address.url});
  group.start();
  for (const char* expected : {"w1 joined 1", "w1 restarted 2"}) {
    Agent worker("w1", builtin_registry(), Config::defaults(), address);
    worker.handle(kEcho, echo);
    worker.start(group.workers);
    EXPECT_EQ(outcome(group[0].call(1, {kEcho})), "ok");
    EXPECT_EQ(news.next(), expected);
    worker.shutdown();
    EXPECT_THAT(news.next(), StartsWith("w1 left"));
  }
}

}  // namespace
}  // namespace tensorway::rpc::test
