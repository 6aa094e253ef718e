// The ucx channel against a real UCX, between two processes.

#include <dlfcn.h>
#include <gmock/gmock.h>
#include <sys/mman.h>
#include <sys/wait.h>

#include <csignal>
#include <filesystem>
#include <thread>

#include "conformance/peer.h"
#include "tensorway/backend/io.h"
#include "tensorway/conformance/payload.h"
#include "tensorway/conformance/suite.h"
#include "ucx/rdma.h"
#include "ucx/segments.h"

namespace tensorway::test {
namespace {

using conformance::Payload;
using testing::HasSubstr;
using namespace std::chrono_literals;

constexpr std::size_t kMiB = std::size_t{1} << 20;
constexpr Clock::duration kPatience = 30s;

/// Sets one of UCX's variables, for this process and the peers that it starts.
class Variable {
 public:
  Variable(const char* name, const std::string& value) : name_(name) { setenv(name, value.c_str(), 1); }
  ~Variable() { unsetenv(name_); }

 private:
  const char* name_;
};

/// Has the control connection go the same way as UCX does.
Settings settings_over(const std::string& transport) {
  return {transport == "tcp" ? "transports=tcp" : "transports=shm,tcp", "channels=ucx"};
}

template <typename T>
Failure outcome(const Future<T>& future) {
  if (!future.wait_for(kPatience)) throw std::runtime_error("an operation hangs");
  return future.failure();
}

template <typename T>
Future<T> succeeded(Future<T> future) {
  if (const Failure failure = outcome(future)) failure->raise();
  return future;
}

Descriptor echo_of(Pipe& pipe, const Payload& payload) {
  succeeded(pipe.send({}, payload.buffers()).result);
  return succeeded(pipe.next()).get();
}

void expect_echo(Pipe& pipe) {
  const Payload sent({3 * kMiB + 1});
  const Payload received({3 * kMiB + 1});
  sent.fill(1);
  succeeded(pipe.receive(echo_of(pipe, sent), received.buffers()).result);
  EXPECT_EQ(received.differences(1), "");
}

ChannelUse use_of(const Pipe& pipe, std::string_view channel) {
  const PipeInfo info = pipe.info();
  return *std::ranges::find(info.channels, channel, &ChannelUse::name);
}

std::size_t count_entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

Clock::duration processor_time_during(Clock::duration time) {
  const std::clock_t before = std::clock();
  std::this_thread::sleep_for(time);
  return std::chrono::microseconds(std::clock() - before);
}

/// Memory that takes seconds to send, and shows when that has begun.
class Untouched {
 public:
  Untouched() = default;
  Untouched(const Untouched&) = delete;
  ~Untouched() { munmap(buffer.data, buffer.size); }

  void await_reader(const Future<void>& sent = {}) const {
    const Clock::time_point until = Clock::now() + kPatience;
    for (unsigned char resident = 0; (resident & 1U) == 0; std::this_thread::yield()) {
      // No reader comes after a time-out.
      if (sent.valid() && sent.done()) return;
      ASSERT_LT(Clock::now(), until);
      ASSERT_EQ(mincore(buffer.bytes().data() + 16 * kMiB, 1, &resident), 0);
    }
  }

  const Buffer buffer{mmap(nullptr, 2048 * kMiB, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), 2048 * kMiB};
};

class UcxConformance : public testing::TestWithParam<std::tuple<std::string, std::string>> {};

TEST_P(UcxConformance, Passes) {
  const auto& [transport, name] = GetParam();
  const Variable only("UCX_TLS", transport);
  Peer peer({"--conformance"}, settings_over(transport));
  Context context(builtin_registry(), make_config(settings_over(transport)));
  conformance::Options options{.seed = static_cast<std::uint64_t>(GTEST_FLAG_GET(random_seed)),
                               .transport = transport,
                               .channel = "ucx"};
  if (kThreadSanitizer) options.max_bytes /= 4;
  const auto verdict = conformance::drive(context, builtin_registry(), peer.url(), name, options);
  EXPECT_TRUE(verdict.passed) << verdict.failure;
}

INSTANTIATE_TEST_SUITE_P(Ucx, UcxConformance,
                         testing::Combine(testing::Values("tcp", "shm"),
                                          testing::ValuesIn(conformance::case_names())),
                         [](const auto& info) {
                           return std::get<0>(info.param) + "_" + std::get<1>(info.param);
                         });

/// A pipe to an echoing peer that has carried a first message. Nothing may be printed, whatever happens to
/// it.
class UcxPipe : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    testing::internal::CaptureStdout();
    expect_echo(pipe_);
  }

  void TearDown() override {
    context_.close();
    EXPECT_EQ(testing::internal::GetCapturedStdout(), "");
  }

  const Variable only_{"UCX_TLS", GetParam()};
  const Untouched endless_{};
  Peer peer_{{}, settings_over(GetParam())};
  Context context_{builtin_registry(), make_config(settings_over(GetParam()))};
  Pipe pipe_ = context_.connect(peer_.url());
};

INSTANTIATE_TEST_SUITE_P(Ucx, UcxPipe, testing::Values("tcp", "shm"),
                         [](const auto& info) { return info.param; });

TEST_P(UcxPipe, FailsBothDirectionsWhenThePeerIsKilled) {
  const Payload payload({9 * kMiB});
  Descriptor echo = echo_of(pipe_, payload);
  const Operation<void> sent = pipe_.send({}, {&endless_.buffer, 1});
  endless_.await_reader();
  peer_.freeze();
  const Operation<void> received = pipe_.receive(std::move(echo), payload.buffers());
  peer_.kill();
  for (const Operation<void>& operation : {sent, received}) {
    EXPECT_THROW(succeeded(operation.result), PeerLost);
    succeeded(operation.released);
  }
}

TEST_P(UcxPipe, ClosesWithoutAFrozenPeerWhoThenSurvivesTheLossOfTheMemory) {
  const Operation<void> sent = pipe_.send({}, {&endless_.buffer, 1});
  endless_.await_reader();
  peer_.freeze();
  pipe_.close();
  EXPECT_THROW(succeeded(sent.result), Closed);
  succeeded(sent.released);
  ASSERT_EQ(mprotect(endless_.buffer.data, endless_.buffer.size, PROT_NONE), 0);
  peer_.thaw();
  Pipe again = context_.connect(peer_.url());
  expect_echo(again);
  EXPECT_EQ(peer_.finish(), "");
}

TEST_P(UcxPipe, GetsItsMemoryBackFromAFrozenPeerAfterATimeOut) {
  const Operation<void> sent = pipe_.send({}, {&endless_.buffer, 1}, {.timeout = 500ms});
  endless_.await_reader(sent.result);
  peer_.freeze();
  EXPECT_THROW(succeeded(sent.result), TimedOut);
  succeeded(sent.released);
  peer_.kill();
}

TEST_P(UcxPipe, StopsReceivesWhetherOrNotTheyHaveBegunAndKeepsThePipe) {
  // The first fills the window, so the second has asked for nothing.
  const std::array payloads{Payload({24 * kMiB}), Payload({kMiB})};
  std::array echoes{echo_of(pipe_, payloads[0]), echo_of(pipe_, payloads[1])};
  // Once this is back, the peer has started both.
  succeeded(pipe_.send({}).result);
  succeeded(pipe_.next());
  peer_.freeze();
  const Operation<void> begun = pipe_.receive(std::move(echoes[0]), payloads[0].buffers());
  const Operation<void> waiting = pipe_.receive(std::move(echoes[1]), payloads[1].buffers());
  pipe_.stop_receiving(waiting.result);
  succeeded(waiting.released);
  pipe_.stop_receiving(begun.result);
  peer_.thaw();
  succeeded(begun.released);
  for (const Payload& payload : payloads) payload.scribble();
  expect_echo(pipe_);
  for (const Payload& payload : payloads) EXPECT_EQ(payload.differences_from_scribble(), "");
}

TEST_P(UcxPipe, SleepsWhenIdleOrStalledAndWakesAgain) {
  EXPECT_LT(processor_time_during(300ms), 30ms);
  const Payload payload({9 * kMiB});
  payload.fill(2);
  Descriptor echo = echo_of(pipe_, payload);
  peer_.freeze();
  const Payload target({9 * kMiB});
  const Operation<void> received = pipe_.receive(std::move(echo), target.buffers());
  EXPECT_LT(processor_time_during(300ms), 30ms);
  peer_.thaw();
  succeeded(received.result);
  EXPECT_EQ(target.differences(2), "");
}

TEST_P(UcxPipe, LetsASmallTransferPassOneThatIsUnderWay) {
  Context other(builtin_registry(), context_.config());
  Listener listener = other.listen();
  Pipe sender = context_.connect(listener.url());
  Pipe receiver = succeeded(listener.accept()).get();
  const Buffer target = other.allocate(endless_.buffer.size);
  const Payload small({200 << 10});
  const Payload small_target({200 << 10});

  sender.send({}, {&endless_.buffer, 1});
  const Operation<void> large = receiver.receive(succeeded(receiver.next()).get(), {&target, 1});
  endless_.await_reader();
  sender.send({}, small.buffers());
  succeeded(receiver.receive(succeeded(receiver.next()).get(), small_target.buffers()).result);
  EXPECT_FALSE(large.result.done());
  other.close();
  succeeded(large.released);
}

TEST_P(UcxPipe, IsNotDisturbedByAForkedChildWhichIsToldToSpawn) {
  const pid_t child = fork();
  if (child == 0) {
    const std::vector<BackendStatus> all = builtin_registry().diagnose(context_.config());
    const BackendStatus& ucx = *std::ranges::find(all, "ucx", &BackendStatus::name);
    _exit(!ucx.usable && ucx.reason.find("spawn") != std::string::npos ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  expect_echo(pipe_);
}

void use_and_close(const Peer& peer, const Settings& settings) {
  Context context(builtin_registry(), make_config(settings));
  Pipe pipe = context.connect(peer.url());
  expect_echo(pipe);
  context.close();
}

TEST(Ucx, LeavesNoThreadOrDescriptorAfterClose) {
  const Peer peer({}, {"channels=ucx,basic"});
  // What the first context of a process sets up for good has nothing to do with UCX.
  use_and_close(peer, {"channels=basic"});
  const std::size_t descriptors = count_entries("/proc/self/fd");
  const std::size_t threads = count_entries("/proc/self/task");
  use_and_close(peer, {"channels=ucx"});
  EXPECT_EQ(count_entries("/proc/self/fd"), descriptors);
  // The kernel lists a thread for a moment after it has been joined.
  const Clock::time_point until = Clock::now() + kPatience;
  while (count_entries("/proc/self/task") > threads) ASSERT_LT(Clock::now(), until);
}

void exit_with_changed_handlers() {
  if (dlopen("libucs.so.0", RTLD_NOW | RTLD_NOLOAD) != nullptr) _exit(NSIG);
  const auto handlers = [] {
    std::array<void (*)(int), NSIG> all{};
    for (int number = 1; number < NSIG; ++number) {
      struct sigaction action {};
      sigaction(number, nullptr, &action);
      all.at(number) = action.sa_handler;
    }
    return all;
  };
  static volatile std::sig_atomic_t caught = 0;
  for (const int number : {SIGHUP, SIGBUS}) std::signal(number, [](int which) { caught = which; });
  const auto before = handlers();
  const Peer peer({}, {"channels=ucx"});
  Context context(builtin_registry(), make_config({"channels=ucx"}));
  Pipe pipe = context.connect(peer.url());
  expect_echo(pipe);
  const auto after = handlers();
  const auto changed = std::ranges::mismatch(before, after).in1 - before.begin();
  std::raise(SIGHUP);
  _exit(changed != NSIG ? static_cast<int>(changed) : caught == SIGHUP ? 0 : SIGHUP);
}

TEST(Ucx, LeavesSignalHandlersAlone) {
  // A fresh process, since it is the loading of UCX that installs them.
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_changed_handlers(), testing::ExitedWithCode(0), "");
}

TEST(Ucx, ListensOnlyOnLoopbackForAPeerOnLoopback) {
  for (const char* secret : {"secret=", "secret=open sesame"}) {
    const Settings settings{"transports=tcp", "channels=ucx", secret};
    const Peer peer({}, settings);
    Context context(builtin_registry(), make_config(settings));
    Pipe pipe = context.connect(peer.url());
    expect_echo(pipe);
    std::vector<std::string> hosts;
    for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
      const int descriptor = std::stoi(entry.path().filename());
      int listens = 0;
      socklen_t size = sizeof listens;
      SocketAddress address{.size = sizeof address.storage};
      getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &size);
      getsockname(descriptor, reinterpret_cast<sockaddr*>(&address.storage), &address.size);
      if (listens != 0 && address.storage.ss_family != AF_UNIX) hosts.push_back(address.host());
    }
    EXPECT_THAT(hosts, testing::ElementsAre("127.0.0.1"));
  }
}

/// Returns why `ucx` was passed over.
std::string expect_fallback(const char* here, const char* there) {
  const Settings settings{"channels=ucx,basic", "log=off"};
  const Variable for_peer("UCX_TLS", there);
  const Peer peer({}, settings);
  const Variable for_us("UCX_TLS", here);
  Context context(builtin_registry(), make_config(settings));
  Pipe pipe = context.connect(peer.url());
  expect_echo(pipe);
  EXPECT_EQ(use_of(pipe, "ucx").bytes_sent, 0);
  EXPECT_GT(use_of(pipe, "basic").bytes_sent, 0);
  return use_of(pipe, "ucx").unusable;
}

TEST(Ucx, GivesWayWhenEitherEndCannotStart) {
  EXPECT_THAT(expect_fallback("pigeon", "tcp"), HasSubstr("UCX cannot start"));
  EXPECT_THAT(expect_fallback("tcp", "pigeon"), HasSubstr("at the other end, UCX cannot start"));
}

TEST(Ucx, GivesWayWhenTheEndsShareNoTransport) {
  EXPECT_THAT(expect_fallback("shm", "tcp"), HasSubstr("UCX cannot reach the peer"));
}

TEST(Ucx, WorksWhereProcessesMayNotReadEachOther) {
  const Peer peer({"--forbid-cma"}, {"channels=ucx"});
  use_and_close(peer, {"channels=ucx"});
}

TEST(Ucx, IsDiagnosed) {
  const auto status = [] {
    const std::vector<BackendStatus> all = builtin_registry().diagnose(make_config());
    return *std::ranges::find(all, "ucx", &BackendStatus::name);
  };
  EXPECT_TRUE(status().usable) << status().reason;
  const Variable only("UCX_TLS", "pigeon");
  EXPECT_FALSE(status().usable);
  EXPECT_THAT(status().reason, HasSubstr("pigeon"));
}

TEST(Ucx, TellsOfRdmaPortsThatItCannotUseAndOfWhatItTakes) {
  const Variable devices("UCX_NET_DEVICES", "lo,absent_0:1");
  const Variable only("UCX_TLS", "tcp");
  const Peer peer({}, {"channels=ucx", "log=off"});
  testing::internal::CaptureStderr();
  use_and_close(peer, {"channels=ucx", "log=info"});
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_THAT(log, HasSubstr("cannot use the RDMA ports absent_0:1"));
  EXPECT_THAT(log, HasSubstr("reaches a peer over tcp/lo"));

  const auto warning = [] {
    const std::vector<BackendStatus> all = builtin_registry().diagnose(make_config());
    return std::ranges::find(all, "ucx", &BackendStatus::name)->warning;
  };
  EXPECT_THAT(warning(), HasSubstr("cannot use the RDMA ports absent_0:1"));
  const Variable plain("UCX_NET_DEVICES", "lo");
  EXPECT_EQ(warning(), "");
}

TEST(UcxLanes, CarryGpuMemoryOnlyByGpuDirectRdma) {
  const auto obstacle = [](const std::vector<ucx::Lane>& lanes) -> std::string {
    const Failure failure =
        ucx::gpu_obstacle(lanes, [](const std::string& card) { return card == "mlx5_0"; });
    return failure ? failure->what() : "";
  };
  for (const char* transport : {"rc_mlx5", "rc_verbs", "dc_mlx5"})
    EXPECT_EQ(obstacle({{"tcp", "eth0"}, {transport, "mlx5_0:1"}}), "");
  EXPECT_THAT(obstacle({{"tcp", "eth0"}, {"tcp", "eth0"}, {"cuda_copy", "cuda"}}),
              testing::AllOf(HasSubstr("(it uses tcp/eth0, cuda_copy/cuda)"), HasSubstr("cuda_staged")));
  EXPECT_NE(obstacle({{"posix", "memory"}, {"cma", "memory"}, {"cuda_ipc", "cuda"}}), "");
  EXPECT_NE(obstacle({{"ud_mlx5", "mlx5_0:1"}}), "");
  EXPECT_NE(obstacle({{"rc_mlx5", "mlx5_1:1"}}), "");
  EXPECT_NE(obstacle({}), "");
}

TEST(UcxSegments, CoversARangeOverFourGibibytesWithoutAGap) {
  const Range range{nullptr, 4097 * kMiB + 1};
  const std::unique_ptr<void, std::function<void(void*)>> space(
      mmap(nullptr, range.size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
      [&](void* start) { munmap(start, range.size); });
  const std::array ranges{Range{static_cast<std::byte*>(space.get()), range.size}};
  std::byte* next = ranges[0].data;
  for (channels::Cursor cursor(ranges); cursor.remaining() > 0;) {
    const ucx::Segment segment = ucx::next_segment(cursor);
    ASSERT_EQ(segment.pieces.at(0).iov_base, next);
    next += segment.size;
  }
  EXPECT_EQ(next, ranges[0].data + range.size);
}

TEST(UcxSegments, PacksSmallRangesOnlyBetweenHosts) {
  const auto count_segments = [](Device device, Device peer_device) {
    std::byte byte{};
    const std::vector ranges(kMaxBuffers, Range{&byte, 1, device, peer_device});
    std::size_t count = 0;
    for (channels::Cursor cursor(ranges); cursor.remaining() > 0; ucx::next_segment(cursor)) ++count;
    return count;
  };
  EXPECT_LE(count_segments({}, {}), 64);
  EXPECT_EQ(count_segments({DeviceType::kCuda}, {}), kMaxBuffers);
  EXPECT_EQ(count_segments({}, {DeviceType::kCuda}), kMaxBuffers);
}

}  // namespace
}  // namespace tensorway::test
