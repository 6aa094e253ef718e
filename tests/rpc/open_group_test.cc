// How the members of an open group know of each other without pipes between them.

#include <gmock/gmock.h>

#include <future>
#include <set>
#include <thread>

#include "rpc/news.h"

namespace tensorway::rpc::test {
namespace {

using ::testing::AllOf;
using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;

/// Agents "w0", "w1", ... that have started alone. `news` has the events of one of them.
class OpenGroupTest : public testing::Test {
 protected:
  void make(WorkerId size, WorkerId observer = 0) {
    for (WorkerId id = 0; id < size; ++id) {
      const auto prepare = [&](Agent& agent) {
        if (id == observer) news_.follow(agent);
        agent.handle(kAsk, [this](const Message& request, const WorkerInfo& /*caller*/) {
          asked_.add();
          may_answer_.await();
          return answer(request);
        });
      };
      agents_.push_back(open_agent("w" + std::to_string(id), id, prepare, config_));
    }
  }

  /// One after another, so they lead in the order of their ids.
  void gather(WorkerId size, WorkerId observer) {
    make(size, observer);
    for (WorkerId id = 1; id < size; ++id) agents_[id].introduce({agents_[0].url()});
    for (WorkerId id = 1; id < size; ++id) ASSERT_THAT(news_.next(), HasSubstr(" joined 1"));
  }

  template <typename Action>
  void at_once(WorkerId first, WorkerId end, Action action) {
    std::vector<std::future<void>> running;
    for (WorkerId id = first; id < end; ++id) running.push_back(std::async(std::launch::async, action, id));
    for (auto& one : running) one.get();
  }

  std::size_t pipes() {
    std::size_t count = 0;
    for (const Agent& agent : agents_) {
      for (const WorkerInfo& other : agent.workers()) count += agent.pipe_info(other.id) ? 1 : 0;
    }
    return count / 2;
  }

  Config config_ = Config::defaults();
  Tally asked_;
  Tally may_answer_;
  News news_;
  std::vector<Agent> agents_;
};

TEST_F(OpenGroupTest, MembersKnowEachOtherAndDialOnTheFirstCall) {
  constexpr WorkerId kSize = 48;
  make(kSize);
  at_once(1, kSize, [&](WorkerId id) { agents_[id].introduce({agents_[0].url()}); });
  for (const Agent& agent : agents_) EXPECT_EQ(agent.workers().size(), kSize);
  EXPECT_EQ(pipes(), kSize - 1);
  EXPECT_EQ(outcome(agents_[7].call(agents_[7].worker("w40").id, {kEcho})), "ok");
  EXPECT_EQ(pipes(), kSize);
  at_once(0, kSize, [&](WorkerId id) { agents_[id].join(); });
}

TEST_F(OpenGroupTest, ANewcomerDialsOneOfTheMembersThatItIsGiven) {
  gather(8, 0);
  std::vector<std::string> urls;
  for (const WorkerInfo& member : agents_[0].workers()) urls.push_back(member.url);
  agents_.push_back(open_agent("w8", 8));
  agents_.back().introduce(urls);
  EXPECT_EQ(pipes(), 8U);
}

TEST_F(OpenGroupTest, AMemberHearsOfThoseThatItHasNeverCalled) {
  gather(3, 1);
  agents_[2].announce_failure("a bug", 60s);
  agents_[2].shutdown();
  const MemberEvent event = news_.next_event();
  EXPECT_EQ(event.change, MemberEvent::Change::kLeft);
  EXPECT_EQ(event.reason, "a bug");
  EXPECT_THAT(outcome(agents_[1].call(2, {kEcho})), AllOf(HasSubstr("\"w2\" has left"), HasSubstr("a bug")));

  agents_[2] = open_agent("w2", 5);
  agents_[2].introduce({agents_[0].url()});
  EXPECT_EQ(agents_[1].worker("w2").id, 5U);
  EXPECT_EQ(news_.next(), "w2 restarted 2");
  agents_[2].join();
  EXPECT_THAT(names_in(agents_[1]), ElementsAre("w0", "w1"));
  EXPECT_EQ(news_.next(), "w2 left 2");
}

TEST_F(OpenGroupTest, TheNextInSeniorityTakesOverFromTheLeader) {
  gather(5, 3);
  agents_[0].shutdown();
  EXPECT_EQ(news_.next(), "w0 left 1");
  agents_[4].join();
  EXPECT_EQ(news_.next(), "w4 left 1");
  Agent newcomer = open_agent("new", 9);
  newcomer.introduce({agents_[2].url()});
  EXPECT_THAT(names_in(newcomer), ElementsAre("w1", "w2", "w3", "new"));
  EXPECT_EQ(news_.next(), "new joined 1");
  EXPECT_FALSE(agents_[3].pipe_info(2));
}

TEST_F(OpenGroupTest, AllKnowANewcomerThatJoinsRightAfterTheLeaderHasGone) {
  constexpr WorkerId kSize = 24;
  gather(kSize, kSize - 1);
  for (WorkerId leader = 0; leader < 8; ++leader) {
    const std::string name = "new" + std::to_string(leader);
    Agent newcomer = open_agent(name, kSize + leader);
    agents_[leader].shutdown();
    newcomer.introduce({agents_[leader + 1].url()});
    for (WorkerId id = leader + 1; id < kSize; ++id) ASSERT_THAT(names_in(agents_[id]), Contains(name)) << id;
    agents_.push_back(std::move(newcomer));
  }
}

TEST_F(OpenGroupTest, ASuccessorThatIsSlowToLeaveLeadsAllAndHoldsUpNobody) {
  config_.peer_timeout = 1h;
  gather(4, 3);
  const PendingCall slow = agents_[2].call(1, {kAsk});
  asked_.await();
  auto leaving = std::async(std::launch::async, [&] { agents_[1].join(); });
  while (agents_[3].workers().size() == 4) std::this_thread::yield();
  agents_[0].shutdown();
  EXPECT_EQ(news_.next(), "w0 left 1");
  EXPECT_EQ(outcome([&] { agents_[3].join(60s); }), "ok");
  may_answer_.add();
  EXPECT_EQ(outcome(slow), "ok");
  leaving.get();
}

TEST_F(OpenGroupTest, ALeaderThatIsSlowToLeaveHoldsUpNoNewcomer) {
  config_.peer_timeout = 1h;
  gather(3, 2);
  const PendingCall slow = agents_[1].call(0, {kAsk});
  asked_.await();
  auto leaving = std::async(std::launch::async, [&] { agents_[0].join(); });
  while (agents_[2].workers().size() == 3) std::this_thread::yield();
  Agent newcomer = open_agent("new", 9, {}, config_);
  EXPECT_EQ(outcome([&] { newcomer.introduce({agents_[2].url()}, 60s); }), "ok");
  EXPECT_THAT(names_in(agents_[1]), Contains("new"));
  may_answer_.add();
  EXPECT_EQ(outcome(slow), "ok");
  leaving.get();
}

TEST_F(OpenGroupTest, ANewcomerFindsTheGroupThoughItsContactLeavesMeanwhile) {
  constexpr WorkerId kSize = 24;
  gather(kSize, kSize - 1);
  for (WorkerId leader = 0; leader + 1 < kSize; ++leader) {
    Agent newcomer = open_agent("new" + std::to_string(leader), kSize + leader);
    const std::string contact = agents_[leader].url();
    auto leaving = std::async(std::launch::async, [&] { agents_[leader].join(); });
    // It may be too late, but must then say so.
    if (outcome([&] { newcomer.introduce({contact}); }) == "ok") {
      EXPECT_THAT(names_in(newcomer), Contains("w" + std::to_string(kSize - 1)));
    }
    leaving.get();
  }
}

TEST_F(OpenGroupTest, MembersThatLeaveWithTheirLeaderAreReportedAsLeftOnce) {
  constexpr WorkerId kLeaving = 16;
  gather(kLeaving + 1, kLeaving);
  at_once(0, kLeaving, [&](WorkerId id) { agents_[id].join(); });
  std::set<std::string> events;
  for (WorkerId id = 0; id < kLeaving; ++id)
    EXPECT_THAT(*events.insert(news_.next()).first, HasSubstr(" left 1"));
  EXPECT_EQ(events.size(), kLeaving);
  EXPECT_THAT(names_in(agents_[kLeaving]), ElementsAre("w16"));
}

TEST_F(OpenGroupTest, AnyMemberDefendsTheNameOfOneThatItHasNoPipeTo) {
  gather(3, 0);
  EXPECT_THAT(outcome([&] { open_agent("w2", 7).introduce({agents_[1].url()}); }),
              AllOf(StartsWith("InvalidArgument"), HasSubstr("\"w2\" is not unique")));
  EXPECT_EQ(agents_[1].worker("w2").url, agents_[2].url());
}

TEST_F(OpenGroupTest, AWorkerThatIsSeniorToAGroupMeetsAllOfIt) {
  make(6, 5);
  agents_[1].introduce({agents_[0].url()});
  for (WorkerId id = 3; id < 6; ++id) agents_[id].introduce({agents_[2].url()});
  agents_[0].introduce({agents_[4].url()});
  EXPECT_EQ(agents_[0].workers().size(), 6U);
  std::set<std::string> events;
  while (events.size() < 5) ASSERT_THAT(*events.insert(news_.next()).first, HasSubstr(" joined 1"));
}

TEST_F(OpenGroupTest, OnePipeMergesTwoGroups) {
  make(6, 5);
  agents_[1].introduce({agents_[0].url()});
  for (WorkerId id = 3; id < 6; ++id) agents_[id].introduce({agents_[2].url()});
  agents_[3].introduce({agents_[1].url()});
  std::set<std::string> events;
  while (events.size() < 5) ASSERT_THAT(*events.insert(news_.next()).first, HasSubstr(" joined 1"));
  EXPECT_EQ(outcome(agents_[5].call(1, {kEcho})), "ok");
}

}  // namespace
}  // namespace tensorway::rpc::test
