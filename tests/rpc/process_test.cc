// The agent against a worker in another process.

#include <gmock/gmock.h>
#include <spawn.h>
#include <sys/wait.h>

#include "rpc/news.h"

namespace tensorway::rpc::test {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;
using ::testing::HasSubstr;
using ::testing::StartsWith;

struct Backends {
  std::string transport;
  std::string channel;
};

/// Has a worker join the open group of `leader` from `url`, and kills it.
void lose_member(const Agent& leader, News& news, std::string name, std::string url) {
  std::string program = WORKER_PROGRAM;
  std::string contact = leader.url();
  std::string transport = "shm";
  const std::array<char*, 6> arguments{program.data(), contact.data(), transport.data(),
                                       name.data(),    url.data(),     nullptr};
  pid_t worker = 0;
  ASSERT_EQ(posix_spawn(&worker, program.c_str(), nullptr, nullptr, arguments.data(), environ), 0);
  EXPECT_EQ(news.next(), name + " joined 1");
  kill(worker, SIGKILL);
  waitpid(worker, nullptr, 0);
  EXPECT_EQ(news.next(), name + " lost 1");
}

TEST(RedialTest, AWorkerOfAnotherJobAtALostMembersAddressIsNotDrawnIn) {
  const std::string prefix = "shm://redial-" + std::to_string(getpid());
  News news;
  const Agent leader = open_agent("w0", 0, [&](Agent& agent) { news.follow(agent); });
  lose_member(leader, news, "first", prefix + "-first");
  Agent stranger("stranger", builtin_registry(), Config::defaults(), {.url = prefix + "-first"});
  stranger.start_open(7);
  // This one's address is redialled after the first one's.
  lose_member(leader, news, "second", prefix + "-second");
  Agent restarted("second", builtin_registry(), Config::defaults(), {.url = prefix + "-second"});
  restarted.start_open(1);
  EXPECT_EQ(news.next(), "second restarted 2");
  EXPECT_THAT(names_in(leader), ElementsAre("w0", "second"));
  EXPECT_THAT(names_in(stranger), ElementsAre("stranger"));
}

class ProcessTest : public ::testing::TestWithParam<Backends> {
 protected:
  void SetUp() override {
    Config config = Config::defaults();
    config.transports = {GetParam().transport};
    // Where cma is forbidden, this falls back.
    config.channels = {GetParam().channel};
    if (GetParam().channel == "cma") config.channels.emplace_back("basic");
    agent_.emplace("w0", builtin_registry(), config);
    agent_->handle_one_way(kNote, [this](const Message&, const WorkerInfo&) { introduced_.add(); });
    // w1 dials first, and that pipe serves both ways; nothing listens at this address.
    agent_->start({{"w0", 0, agent_->url()}, {"w1", 1, "shm://nobody-" + std::to_string(getpid())}});

    std::string program = WORKER_PROGRAM;
    std::string url = agent_->url();
    const std::array<char*, 4> arguments{program.data(), url.data(), config.transports[0].data(), nullptr};
    ASSERT_EQ(posix_spawn(&worker_, program.c_str(), nullptr, nullptr, arguments.data(), environ), 0);
    introduced_.await();
  }

  [[nodiscard]] int exit_status() const {
    int status = -1;
    waitpid(worker_, &status, 0);
    return status;
  }

  Tally introduced_;
  std::optional<Agent> agent_;
  pid_t worker_ = 0;
};

TEST_P(ProcessTest, EchoesAndJoins) {
  std::vector<std::pair<std::string, Future<Message>>> calls;
  for (std::size_t size = 1; size < 20 * kMiB; size *= 5) {
    const std::string sent = noise(size, size);
    calls.emplace_back(sent, agent_->call(1, {kEcho, "", {tensor_of(sent)}}).result);
  }
  EXPECT_EQ(agent_->pipe_info(1).value().transport, GetParam().transport);
  agent_->join();
  for (const auto& [sent, call] : calls) EXPECT_TRUE(contents(call.get().tensors.at(0)) == sent);
  EXPECT_EQ(exit_status(), 0);
}

TEST_P(ProcessTest, AKilledWorkerFailsEverythingAndReleasesTensors) {
  const Buffer tensor = tensor_of(noise(8 * kMiB, 1));
  std::vector<PendingCall> calls(24);
  for (PendingCall& call : calls) call = agent_->call(1, {kEcho, "", {tensor}});
  const auto lost = AllOf(StartsWith("PeerLost"), HasSubstr("w1"));
  EXPECT_THAT(outcome(agent_->call(1, {kAsk})), lost);
  for (const PendingCall& call : calls) {
    if (call.result.failure()) {
      EXPECT_THAT(outcome(call), lost);
    } else {
      EXPECT_TRUE(contents(call.result.get().tensors.at(0)) == contents(tensor));
    }
    call.released.wait();
  }
  EXPECT_EQ(tensor.owner.use_count(), 1);
  EXPECT_THAT(outcome(agent_->call(1, {kEcho})), lost);
  EXPECT_THAT(outcome([&] { agent_->join(); }), lost);
  EXPECT_EQ(WTERMSIG(exit_status()), SIGKILL);
}

INSTANTIATE_TEST_SUITE_P(Links, ProcessTest,
                         ::testing::Values(Backends{"tcp", "basic"}, Backends{"tls", "basic"},
                                           Backends{"shm", "shm"}, Backends{"shm", "cma"}),
                         [](const auto& info) { return info.param.transport + "_" + info.param.channel; });

}  // namespace
}  // namespace tensorway::rpc::test
