// What is special to `striped`: when its connections and threads come and go, and stripes that fail. The
// conformance suite covers its transfers.

#include <linux/filter.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sched.h>
#include <sys/eventfd.h>
#include <sys/ptrace.h>
#include <sys/resource.h>
#include <sys/wait.h>

#include <deque>
#include <fstream>
#include <future>
#include <thread>

#include "pipe/fixtures.h"
#include "pipe/sockets.h"
#include "striped/cores.h"
#include "striped/io_thread.h"
#include "striped/jobs.h"

namespace tensorway::test {
namespace {

using channels::StripeHeader;
using Descriptors = std::map<int, std::string>;

/// Repeats `step` until it returns true.
template <typename Step>
bool eventually(Step step) {
  const Clock::time_point end = Clock::now() + kPatience;
  while (!step()) {
    if (Clock::now() > end) return false;
    std::this_thread::sleep_for(2ms);
  }
  return true;
}

std::vector<pid_t> io_threads_of(pid_t process) {
  std::vector<pid_t> threads;
  for (const auto& thread :
       std::filesystem::directory_iterator("/proc/" + std::to_string(process) + "/task")) {
    std::string name;
    std::ifstream(thread.path() / "comm") >> name;
    if (name == "tensorway-io") threads.push_back(std::stoi(thread.path().filename()));
  }
  return threads;
}

std::size_t io_threads() { return io_threads_of(getpid()).size(); }

/// Drops every packet that comes, as a firewall does that has forgotten the connection.
void drop_packets(int socket) {
  sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
  const sock_fprog filter{1, &drop};
  ASSERT_EQ(setsockopt(socket, SOL_SOCKET, SO_ATTACH_FILTER, &filter, sizeof filter), 0);
}

/// States in `tcp_info`.
enum class TcpState : std::uint8_t { kSynSent = 2, kListening = 10 };

/// The first of `sockets` in that state, or -1.
int socket_in(TcpState state, const std::vector<int>& sockets) {
  for (const int socket : sockets) {
    tcp_info info{};
    socklen_t size = sizeof info;
    if (getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) == 0 && TcpState{info.tcpi_state} == state)
      return socket;
  }
  return -1;
}

std::vector<int> sockets_since(const Descriptors& before) {
  std::vector<int> sockets;
  for (const auto& entry : open_descriptors()) {
    if (entry.second.starts_with("socket:") && std::ranges::count(before, entry) == 0)
      sockets.push_back(entry.first);
  }
  return sockets;
}

/// One pipe to a process that sends everything back. The parameter is the transport.
class Stripes : public testing::TestWithParam<const char*> {
 protected:
  static constexpr std::size_t kStripes = 3;

  static Settings settings(const Settings& more = {}) {
    Settings all{std::string("transports=") + GetParam(), "channels=striped,basic", "io_threads=2",
                 "stripes=" + std::to_string(kStripes)};
    all.insert(all.end(), more.begin(), more.end());
    return all;
  }

  void connect(const Settings& ours = {}, const Settings& theirs = {}) {
    peer_.emplace(Settings{}, settings(theirs));
    pipe_.emplace(context_.emplace(make_context(settings(ours))).connect(peer_->url()));
    echo(*pipe_, 2 * kMaxInlineBytes);
    before_ = open_descriptors();
  }

  /// Makes large transfers until there are `count` stripes, and gives their sockets.
  std::vector<int> open_stripes(std::size_t count = kStripes) {
    EXPECT_TRUE(eventually([&] {
      echo(*pipe_, kLarge);
      return sockets_since(before_).size() >= count;
    }));
    // The last one may have been in its handshake.
    for (int i = 0; i < 2; ++i) echo(*pipe_, kLarge);
    return sockets_since(before_);
  }

  /// Large transfers go on, and are right, until the pipe fails. Gives that failure.
  std::string failure_of_traffic(const std::function<void()>& before_each = [] {}) {
    const Payload source({kLarge});
    const Payload target({kLarge});
    source.fill(1);
    std::string failure = "ok";
    eventually([&] {
      before_each();
      const auto sent = pipe_->send({}, source.buffers());
      if (Future<Descriptor> next = pipe_->next(); (failure = ending(next)) == "ok") {
        const auto received = pipe_->receive(std::move(next).get(), target.buffers());
        failure = ending(received.result);
        EXPECT_EQ(ending(received.released), "ok");
      }
      EXPECT_EQ(ending(sent.released), "ok");
      if (failure != "ok") return true;
      EXPECT_EQ(target.differences(1), "");
      return false;
    });
    EXPECT_TRUE(eventually([] { return io_threads() == 0; }));
    return failure;
  }

  std::optional<Peer> peer_;
  std::optional<Context> context_;
  std::optional<Pipe> pipe_;
  Descriptors before_;
};

TEST_P(Stripes, OpenAtFirstNeedCloseWhenIdleAndOpenAgain) {
  connect({"peer_timeout_s=2"});
  EXPECT_EQ(io_threads(), 0);
  EXPECT_EQ(use_of(*pipe_, "striped").bytes_sent, 0);
  const auto peers_descriptors = [&] {
    return std::distance(std::filesystem::directory_iterator("/proc/" + std::to_string(peer_->pid()) + "/fd"),
                         {});
  };
  const auto peers_before = peers_descriptors();
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(open_stripes().size(), kStripes);
    EXPECT_EQ(io_threads(), 2);
    // Two for each thread, and one through which the stripes report.
    EXPECT_EQ(open_descriptors().size(), before_.size() + kStripes + 2 * 2 + 1);
    EXPECT_TRUE(eventually([&] { return open_descriptors() == before_ && io_threads() == 0; }));
    EXPECT_TRUE(eventually([&] { return peers_descriptors() == peers_before; }));
  }
  EXPECT_EQ(use_of(*pipe_, "basic").bytes_sent, 2 * kMaxInlineBytes);
  EXPECT_EQ(peer_->finish(), "");
}

TEST_P(Stripes, AreAsManyAsTheEndWithFewerHasAndEachCarriesSegments) {
  for (const auto& [ours, theirs] : {std::pair{"stripes=2", "stripes=5"}, {"stripes=5", "stripes=2"}}) {
    connect({ours}, {theirs});
    const std::vector<int> sockets = open_stripes(2);
    EXPECT_EQ(sockets.size(), 2);
    for (const int socket : sockets) {
      EXPECT_TRUE(eventually([&] {
        echo(*pipe_, kLarge);
        tcp_info info{};
        socklen_t size = sizeof info;
        getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size);
        return std::min(info.tcpi_bytes_acked, info.tcpi_bytes_received) > StripeHeader::kSegmentBytes;
      }));
    }
    context_->close();
  }
}

TEST_P(Stripes, OfManyPipesAreBoundedByTheThreadsOfEitherEnd) {
  constexpr std::size_t kPipes = 4;
  connect({"io_threads=8", "peer_timeout_s=2"});
  std::deque<Pipe> pipes;
  for (std::size_t i = 0; i < kPipes; ++i) pipes.push_back(context_->connect(peer_->url()));
  for (int round = 0; round < 2; ++round) {
    for (Pipe& pipe : pipes) echo(pipe, kLarge);
    // The peer's two threads allow four stripes, and each further pipe may have one.
    EXPECT_LE(sockets_since(before_).size() - kPipes, 4 + kPipes - 1);
  }
  EXPECT_TRUE(eventually([] { return io_threads() == 0; }));
}

TEST_P(Stripes, AreOnByDefaultFromFourCoresAndOffWithoutAWarningBelow) {
  const Settings defaults{"stripes=0", "io_threads=0"};
  connect({}, defaults);
  echo(*pipe_, kLarge);
  EXPECT_GE(use_of(*pipe_, channels::usable_cores() >= 4 ? "striped" : "basic").bytes_received, kLarge);
  EXPECT_EQ(peer_->finish(), "");
}

TEST_P(Stripes, OneThatDiesFailsThePipe) {
  connect();
  shutdown(open_stripes().front(), SHUT_RDWR);
  EXPECT_THAT(failure_of_traffic(), AllOf(is("PeerLost"), HasSubstr(pipe_->info().peer)));
}

TEST_P(Stripes, OneThatEndsBeforeTheGoodbyeLosesNoMessage) {
  Link link(settings({"stripes=1"}));
  const Descriptors before = open_descriptors();
  cross(link.client, link.server, kLarge);
  shutdown(sockets_since(before).at(0), SHUT_RDWR);
  EXPECT_THAT(ending(link.server.next(300ms)), is("TimedOut"));
  EXPECT_EQ(ending(link.client.send({}).result), "ok");
  link.client.close();
  EXPECT_EQ(ending(link.server.next()), "ok");
  EXPECT_THAT(ending(link.server.next()), is("Closed"));
}

TEST_P(Stripes, OneThatStallsFailsThePipeThoughTheOthersWork) {
  connect({"peer_timeout_s=1"});
  open_stripes();
  // Again for each transfer, since idle stripes are closed after half a second here, and replaced.
  const auto cut_first = [&] {
    if (const auto stripes = sockets_since(before_); stripes.size() == kStripes)
      drop_packets(stripes.front());
  };
  EXPECT_THAT(failure_of_traffic(cut_first), AllOf(is("PeerLost"), HasSubstr("connection for tensors")));
}

TEST_P(Stripes, ThatCarryNothingOneWayBeatAsOftenAsTheOtherEndNeeds) {
  Link link(settings({"peer_timeout_s=0.5"}), settings({"peer_timeout_s=3600"}));
  for (const auto end = Clock::now() + 1s; Clock::now() < end;) cross(link.client, link.server, kLarge);
  EXPECT_GT(use_of(link.client, "striped").bytes_sent, 0);
}

TEST_P(Stripes, WaitForDescriptorsToOpenAgain) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "the sanitizer needs descriptors for the pipe through which it probes memory";
#endif
  connect({"peer_timeout_s=2"});
  open_stripes();
  ASSERT_TRUE(eventually([&] { return open_descriptors() == before_; }));
  rlimit usual{};
  ASSERT_EQ(prlimit(peer_->pid(), RLIMIT_NOFILE, nullptr, &usual), 0);
  const rlimit few{3, usual.rlim_max};
  ASSERT_EQ(prlimit(peer_->pid(), RLIMIT_NOFILE, &few, nullptr), 0);
  const Payload payload({kLarge});
  const auto sent = pipe_->send({}, payload.buffers());
  EXPECT_FALSE(sent.result.wait_for(300ms));
  ASSERT_EQ(prlimit(peer_->pid(), RLIMIT_NOFILE, &usual, nullptr), 0);
  EXPECT_EQ(ending(sent.result), "ok");
}

TEST_P(Stripes, OneThatFailsToConnectIsDialledAgain) {
  const Descriptors before = open_descriptors();
  Link link(settings({"peer_timeout_s=2"}));
  cross(link.client, link.server, kLarge);
  ASSERT_TRUE(eventually([] { return io_threads() == 0; }));
  const int listener = socket_in(TcpState::kListening, sockets_since(before));
  drop_packets(listener);
  auto crossed = std::async(std::launch::async, [&] { cross(link.client, link.server, kLarge); });
  int dialling = -1;
  ASSERT_TRUE(
      eventually([&] { return (dialling = socket_in(TcpState::kSynSent, sockets_since(before))) >= 0; }));
  ASSERT_EQ(shutdown(dialling, SHUT_RDWR), 0);
  const int unused = 0;
  ASSERT_EQ(setsockopt(listener, SOL_SOCKET, SO_DETACH_FILTER, &unused, sizeof unused), 0);
  EXPECT_NO_THROW(crossed.get());
}

TEST_P(Stripes, OfAThreadThatIsHeldUpAreNotTakenForStalledByEitherEnd) {
  // Made first, since stripes that idle for half of the time-out are replaced, along with their threads.
  const Payload payload({kLarge});
  connect({"peer_timeout_s=2"}, {"peer_timeout_s=2"});
  open_stripes();
  const std::vector<pid_t> threads = io_threads_of(peer_->pid());
  ASSERT_FALSE(threads.empty());
  for (const pid_t thread : threads) {
    if (ptrace(PTRACE_SEIZE, thread, nullptr, nullptr) != 0) GTEST_SKIP() << "ptrace is not permitted";
    ptrace(PTRACE_INTERRUPT, thread, nullptr, nullptr);
    waitpid(thread, nullptr, __WALL);
  }
  const auto sent = pipe_->send({}, payload.buffers());
  EXPECT_FALSE(sent.result.wait_for(4s));
  for (const pid_t thread : threads) ptrace(PTRACE_DETACH, thread, nullptr, nullptr);
  EXPECT_EQ(ending(sent.result), "ok");
}

INSTANTIATE_TEST_SUITE_P(Striped, Stripes, testing::Values("tcp", "tls"),
                         [](const auto& named) { return std::string(named.param); });

TEST(Segments, OneThatWasNotAskedForEndsThePipe) {
  const Settings settings{"transports=tcp", "channels=striped", "stripes=1"};
  Link link(settings);
  const Descriptors before = open_descriptors();
  cross(link.client, link.server, kLarge);
  const StripeHeader header{4711, 0};
  // From one end only, since the other end's socket is closed as soon as this arrives.
  ASSERT_EQ(send(sockets_since(before).at(0), &header, sizeof header, MSG_NOSIGNAL), ssize_t{sizeof header});
  EXPECT_THAT((std::array{ending(link.client.next()), ending(link.server.next())}),
              testing::Contains(AllOf(is("InvalidMessage"), HasSubstr("not asked for"))));
}

TEST(Segments, MustBeWithinTheirTransferAndComeOnce) {
  std::vector<std::byte> memory(StripeHeader::kSegmentBytes + 1);
  const std::array ranges{Range{memory.data(), memory.size()}};
  channels::BulkJobs jobs;
  jobs.add_receive(std::make_shared<channels::BulkJob>(7, ranges));
  EXPECT_EQ(jobs.admit({7, 1})->segments[1].at(0).iov_len, 1);
  EXPECT_THAT([&] { jobs.admit({7, 1}); }, ThrowsMessage<InvalidMessage>(HasSubstr("twice")));
  EXPECT_THAT([&] { jobs.admit({7, 2}); }, ThrowsMessage<InvalidMessage>(HasSubstr("beyond the end")));
  jobs.remove_receive(7);
  EXPECT_THAT([&] { jobs.admit({7, 0}); }, ThrowsMessage<InvalidMessage>(HasSubstr("not asked for")));
}

TEST(Segments, OfAWithdrawnJobDoNotCountAsCopies) {
  channels::BulkJob job(7, {});
  EXPECT_TRUE(job.try_begin_copy());
  job.withdrawn = true;
  EXPECT_FALSE(job.try_begin_copy());
  EXPECT_EQ(job.copiers, 1);
}

TEST(IoThreads, HaveTheCoresOfTheProcessThoughAPinnedThreadStartsThem) {
  const auto own_cores = [] {
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    return CPU_COUNT(&cores);
  };
  const Fd writable = Fd::open([] { return eventfd(0, EFD_CLOEXEC); });
  std::promise<int> cores;
  std::optional<channels::IoThread> thread;
  std::thread([&] {
    cpu_set_t one{};
    CPU_SET(sched_getcpu(), &one);
    EXPECT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    thread.emplace();
  }).join();
  thread->add(writable.get(), [&] {
    cores.set_value(own_cores());
    return false;
  });
  EXPECT_EQ(cores.get_future().get(), own_cores());
}

}  // namespace
}  // namespace tensorway::test
