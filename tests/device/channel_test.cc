// Which channel carries device memory, what it leaves alone, and how it fails.

#include <sys/wait.h>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/lsan_interface.h>
#endif

#include "device/gpus.h"

namespace tensorway::test {
namespace {

using testing::ElementsAre;

std::vector<int> devices_with_a_context() {
  std::vector<int> active;
  for (int ordinal = 0; ordinal < static_cast<int>(driver().device_count()); ++ordinal) {
    unsigned flags = 0;
    int is_active = 0;
    EXPECT_EQ(STANDIN_FIND(cuDevicePrimaryCtxGetState)(ordinal, &flags, &is_active), CUDA_SUCCESS);
    if (is_active != 0) active.push_back(ordinal);
  }
  return active;
}

void exit_with_whether_cuda_was_loaded() {
  const Peer peer({});
  Context context = make_context();
  Pipe pipe = context.connect(peer.url());
  echo(pipe, kLarge);
  _exit(dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) != nullptr ? 1 : 0);
}

TEST(CpuJob, NeverLoadsTheDriver) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(exit_with_whether_cuda_was_loaded(), testing::ExitedWithCode(0), "");
}

using Routing = OnGpus;
class SimulatedRouting : Setting<kStandinDevices, 3>, public OnStandin {};

TEST_F(Routing, ByDefaultTakesIpcBetweenGpusAndStagesToTheCpu) {
  const Peer peer({});
  Context context = make_context({"log=off"});
  Pipe pipe = context.connect(peer.url());
  echo(pipe, gpu(0), gpu(0), kLarge);
  EXPECT_EQ(use_of(pipe, "cuda_ipc").bytes_sent, kLarge);
  EXPECT_EQ(use_of(pipe, "cuda_ipc").bytes_staged, 0);
  echo(pipe, gpu(0), {}, 5);
  EXPECT_EQ(use_of(pipe, "cuda_staged").bytes_sent, 5);
}

TEST_F(Routing, NamesTheDevicesThatNoChannelCarries) {
  Link link({"channels=basic"});
  const Payload payload = payload_on(gpu(0), gpu(0), {8});
  EXPECT_THAT(ending(link.client.send({}, payload.buffers()).result),
              AllOf(is("InvalidArgument"), HasSubstr("from cuda:0 to cuda:0")));
  await(link.server.next());
  cross(link.client, link.server, kLarge);
}

TEST_F(Routing, NamesAGpuThatTheReceiverLacks) {
  Link link({"channels=cuda_staged,basic"});
  const Payload payload = payload_on(gpu(0), {DeviceType::kCuda, 200}, {8});
  EXPECT_THAT(ending(link.client.send({}, payload.buffers()).result),
              AllOf(is("InvalidArgument"), HasSubstr("at the receiver, there is no GPU cuda:200")));
}

TEST_F(Routing, AForkedChildIsToldToSpawn) {
  const Buffer inherited = driver().allocate(gpu(0), 8, {});
  const pid_t child = fork();
  if (child == 0) {
    try {
      static_cast<void>(driver().pool_stream(gpu(0)));
    } catch (const InvalidArgument& error) {
      _exit(std::string_view(error.what()).ends_with("spawn the child") ? 0 : 1);
    }
    _exit(2);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
}

TEST_F(SimulatedRouting, StagesOnlyThePairWithoutPeerAccess) {
  const Peer peer({}, {"log=off"});
  Context context = make_context({"channels=cuda_ipc,shm,cuda_staged"});
  Pipe pipe = context.connect(peer.url());
  testing::internal::CaptureStderr();
  for (int round = 0; round < 2; ++round) echo(pipe, gpu(0), gpu(2), kLarge);
  echo(pipe, gpu(0), gpu(1), 9);
  const std::string log = testing::internal::GetCapturedStderr();

  EXPECT_THAT(log, HasSubstr("channel cuda_ipc is unusable from cuda:0 to cuda:2"));
  EXPECT_EQ(std::ranges::count(log, '\n'), 1);
  EXPECT_EQ(use_of(pipe, "cuda_staged").bytes_sent, 2 * kLarge);
  const ChannelUse ipc = use_of(pipe, "cuda_ipc");
  EXPECT_EQ(ipc.bytes_sent, 9);
  ASSERT_EQ(ipc.unlinked.size(), 1);
  EXPECT_THAT(ipc.unlinked[0].reason, HasSubstr("no peer access"));
}

TEST_F(SimulatedRouting, AnEndWithoutAGpuStillReceivesFromOne) {
  setenv("CUDA_VISIBLE_DEVICES", "", 1);
  const Peer peer({}, {"log=off"});
  unsetenv("CUDA_VISIBLE_DEVICES");
  Context context = make_context({"log=off"});
  Pipe pipe = context.connect(peer.url());
  echo(pipe, gpu(0), {}, kLarge);
}

TEST_F(SimulatedRouting, DevicesAreWhatEachEndCallsThem) {
  setenv("CUDA_VISIBLE_DEVICES", "2,1", 1);
  const Peer peer({}, {"log=off"});
  unsetenv("CUDA_VISIBLE_DEVICES");
  Context context = make_context({"log=off"});
  Pipe pipe = context.connect(peer.url());
  // The peer's first is the one that has no access to the others.
  echo(pipe, gpu(2), gpu(0), 10);
  echo(pipe, gpu(0), gpu(0), 200);
  EXPECT_EQ(use_of(pipe, "cuda_ipc").bytes_sent, 10);
  EXPECT_EQ(use_of(pipe, "cuda_staged").bytes_sent, 200);
}

TEST_F(SimulatedRouting, NcclGivesWayWhenBothRanksAreOnOneGpu) {
  if (const std::string reason = missing("nccl"); !reason.empty()) GTEST_SKIP() << reason;
  const Settings settings{"channels=nccl,cuda_ipc", "log=off"};
  const Peer peer({}, settings);
  Context context = make_context(settings);
  Pipe pipe = context.connect(peer.url());
  echo(pipe, gpu(0), gpu(0), kLarge);
  EXPECT_EQ(use_of(pipe, "cuda_ipc").bytes_sent, kLarge);
  ASSERT_EQ(use_of(pipe, "nccl").unlinked.size(), 1);
  EXPECT_THAT(use_of(pipe, "nccl").unlinked[0].reason, HasSubstr("same GPU"));
}

TEST_F(SimulatedRouting, NcclKeepsToTheInterfaceOfTheListener) {
  if (const std::string reason = missing("nccl"); !reason.empty()) GTEST_SKIP() << reason;
  unsetenv("NCCL_SOCKET_IFNAME");
  const Settings settings{"channels=nccl"};
  const Peer peer({}, settings);
  Context context = make_context(settings);
  const Listener listener = context.listen();
  Pipe pipe = context.connect(peer.url());
  echo(pipe, gpu(0), gpu(1), 8);
  EXPECT_STREQ(std::getenv("NCCL_SOCKET_IFNAME"), "=lo");
}

TEST_F(Routing, NcclGivesWayToVariablesThatWouldBreakIt) {
  if (const std::string reason = missing("nccl"); !reason.empty()) GTEST_SKIP() << reason;
  const Settings settings{"channels=nccl,cuda_ipc", "log=off"};
  Context context = make_context(settings);
  for (const auto& [name, value] : {std::pair{"NCCL_COMM_BLOCKING", "1"}, {"NCCL_COMM_ID", "127.0.0.1:1"}}) {
    for (const bool at_peer : {false, true}) {
      if (at_peer) setenv(name, value, 1);
      const std::unique_ptr<Peer> peer = start_peer({}, settings);
      at_peer ? unsetenv(name) : setenv(name, value, 1);
      Pipe pipe = context.connect(peer->url());
      echo(pipe, gpu(0), gpu(1), 8);
      ASSERT_EQ(use_of(pipe, "nccl").unlinked.size(), 1);
      EXPECT_THAT(use_of(pipe, "nccl").unlinked[0].reason, HasSubstr(name));
      pipe.close();
      unsetenv(name);
    }
  }
}

TEST_F(Routing, UcxLeavesGpuMemoryToOthersWithoutRdma) {
  if (const std::string reason = missing("ucx"); !reason.empty()) GTEST_SKIP() << reason;
  const Settings settings{"channels=ucx,cuda_staged", "log=off"};
  const Peer peer({}, settings);
  Context context = make_context(settings);
  Pipe pipe = context.connect(peer.url());
  echo(pipe, gpu(0), gpu(0), kLarge);
  EXPECT_EQ(use_of(pipe, "cuda_staged").bytes_sent, kLarge);
  ASSERT_EQ(use_of(pipe, "ucx").unlinked.size(), 1);
  EXPECT_THAT(use_of(pipe, "ucx").unlinked[0].reason,
              testing::AnyOf(HasSubstr("no GPUDirect RDMA"), HasSubstr("no support for CUDA")));
}

TEST_F(Routing, TheDiagnosisWarnsOfASingleHardwareQueue) {
  const auto warning_with = [](const char* queues) {
    setenv(kConnections, queues, 1);
    const std::vector<BackendStatus> all = builtin_registry().diagnose(make_config());
    return std::ranges::find(all, "cuda_ipc", &BackendStatus::name)->warning;
  };
  EXPECT_THAT(warning_with("1"), HasSubstr("set it to 32"));
  EXPECT_EQ(warning_with("8"), "");
}

TEST_F(Routing, LocalTakesPooledMemoryToAnotherGpu) {
  Link link({"channels=local"});
  const Payload contents = payload_on(gpu(0), gpu(1), {kLarge});
  const Payload target = payload_on(gpu(1), gpu(0), {kLarge});
  contents.fill(3);
  Buffer source = contents.buffers()[0];
  driver().with_device(gpu(0), [&] {
    STANDIN_FIND(cuMemAllocAsync)
    (reinterpret_cast<CUdeviceptr*>(&source.data), kLarge, static_cast<CUstream>(source.stream.handle));
  });
  driver().copy(source.data, contents.buffers()[0].data, kLarge, gpu(0), source.stream);
  link.client.send({}, {&source, 1});
  await(link.server.receive(await(link.server.next()), target.buffers()).result);
  EXPECT_EQ(target.differences(3), "");
}

/// A pipe to an echoing peer, on the channel that the parameter starts with.
class EveryChannel : public OnGpus, public testing::WithParamInterface<std::string> {
 protected:
  void SetUp() override {
    OnGpus::SetUp();
    if (const std::string reason = missing(channel_); !reason.empty()) GTEST_SKIP() << reason;
    if (IsSkipped()) return;
    peer_ = start_peer({}, settings_);
    pipe_ = context_.connect(peer_->url());
    echo(*pipe_, gpu(1), gpu(0), kLarge);
  }

  const std::string channel_ = GetParam().substr(0, GetParam().find(','));
  const Settings settings_{"channels=" + GetParam()};
  std::unique_ptr<Peer> peer_;
  Context context_ = make_context(settings_);
  std::optional<Pipe> pipe_;
};

INSTANTIATE_TEST_SUITE_P(Device, EveryChannel, testing::Values("cuda_ipc", "cuda_staged,shm", "nccl"),
                         [](const auto& info) { return info.param.substr(0, info.param.find(',')); });

TEST_P(EveryChannel, MakesAContextOnlyOnItsOwnGpu) {
  EXPECT_THAT(devices_with_a_context(), ElementsAre(gpu(1).index));
}

TEST_P(EveryChannel, NeverMakesTheHostWaitForTheDevice) {
  if (!simulated()) GTEST_SKIP() << "only the stand-in counts waits";
  for (const std::size_t size : {std::size_t{1}, std::size_t{4096}, kLarge})
    echo(*pipe_, gpu(1), gpu(0), size);
  const StandinCounters total = counters();
  EXPECT_EQ(total.synchronizations, 0);
  EXPECT_EQ(total.blocking_copies, 0);
  EXPECT_EQ(total.frees, 0);
}

TEST_P(EveryChannel, GoesOnWhileAnotherThreadCapturesAGraph) {
  if (!simulated()) GTEST_SKIP() << "only the stand-in pretends to capture";
  STANDIN_FIND(standin_capture)(1);
  EXPECT_NO_THROW(echo(*pipe_, gpu(1), gpu(0), kLarge));
  STANDIN_FIND(standin_capture)(0);
}

TEST_P(EveryChannel, ReusesEventsAndMemory) {
  if (!simulated()) GTEST_SKIP() << "only the stand-in counts calls";
  const StandinCounters before = counters();
  for (int round = 0; round < 100; ++round) echo(*pipe_, gpu(1), gpu(0), 4096);
  EXPECT_LT(counters().events_created - before.events_created, 20);
  EXPECT_LT(counters().allocations - before.allocations, 20);
}

TEST_P(EveryChannel, AllocatesNothingForATransfer) {
  if (!simulated()) GTEST_SKIP() << "only the stand-in counts calls";
  const Payload payload = payload_on(gpu(1), gpu(0), {3 * kLarge});
  context_.empty_cache();
  const std::uint64_t before = counters().allocations;
  await(pipe_->send({}, payload.buffers()).result);
  await(pipe_->receive(await(pipe_->next()), payload.buffers()).result);
  EXPECT_EQ(counters().allocations, before);
}

TEST_P(EveryChannel, FailsBothDirectionsWhenThePeerIsKilled) {
  const Payload source = payload_on(gpu(1), gpu(0), {8 * kLarge});
  const Payload target = payload_on(gpu(1), gpu(0), {8 * kLarge});
  await(pipe_->send({}, source.buffers()).result);
  Descriptor reply = await(pipe_->next());
  peer_->freeze();
  const Operation<void> received = pipe_->receive(std::move(reply), target.buffers());
  const Operation<void> sent = pipe_->send({}, source.buffers());
  EXPECT_FALSE(received.result.wait_for(50ms));
  peer_->kill();
  for (const Operation<void>& operation : {sent, received}) {
    EXPECT_THAT(ending(operation.result), is("PeerLost"));
    await(operation.released);
  }
  // No stream is left waiting for the dead.
  target.fill(1);
  EXPECT_EQ(target.differences(1), "");
}

TEST_P(EveryChannel, DeliversOrFailsWheneverThePeerIsKilled) {
  const Payload source = payload_on(gpu(1), gpu(0), {kLarge, 5, kLarge});
  const Payload target = payload_on(gpu(1), gpu(0), {kLarge, 5, kLarge});
  source.fill(7);
  for (int round = 0; round < 6; ++round) {
    const std::unique_ptr<Peer> peer = start_peer({}, settings_);
    Pipe pipe = context_.connect(peer->url());
    await(pipe.send({}, source.buffers()).result);
    target.scribble();
    const Operation<void> received = pipe.receive(await(pipe.next()), target.buffers());
    const Operation<void> sent = pipe.send({}, source.buffers());
    static_cast<void>(received.result.wait_for(round * round * 500us));
    peer->kill();
    EXPECT_THAT(outcome(received.result) ? ending(received.result) : target.differences(7),
                testing::AnyOf("", is("PeerLost")));
    await(received.released);
    await(sent.released);
  }
}

TEST_P(EveryChannel, GetsItsMemoryBackFromAFrozenPeer) {
  const Payload source = payload_on(gpu(1), gpu(0), {8 * kLarge});
  const Operation<void> sent = pipe_->send({}, source.buffers(), {.timeout = 300ms});
  // Long enough for the peer to begin, and too short for it to finish.
  static_cast<void>(sent.result.wait_for(simulated() ? 30ms : 0ms));
  peer_->freeze();
  EXPECT_THAT(ending(sent.result), testing::AnyOf("ok", is("TimedOut")));
  await(sent.released);
  peer_->kill();
}

TEST_P(EveryChannel, StopsAReceiveWithoutAFrozenPeerAndKeepsThePipe) {
  const Payload payload = payload_on(gpu(1), gpu(0), {kLarge, 5});
  await(pipe_->send({}, payload.buffers()).result);
  Descriptor reply = await(pipe_->next());
  payload.scribble();
  finish_work(gpu(1), payload.buffers()[0].stream);
  peer_->freeze();
  const Operation<void> received = pipe_->receive(std::move(reply), payload.buffers());
  EXPECT_FALSE(received.result.wait_for(50ms));
  pipe_->stop_receiving(received.result);
  await(received.released);
  peer_->thaw();
  echo(*pipe_, gpu(1), gpu(0), kLarge);
  EXPECT_EQ(payload.differences_from_scribble(), "");
}

TEST_P(EveryChannel, WritesNothingAfterAReceiveWasStoppedAtAnyTime) {
  const Payload source = payload_on(gpu(1), gpu(0), {2 * kLarge});
  const Payload target = payload_on(gpu(1), gpu(0), {2 * kLarge});
  source.fill(1);
  for (int round = 0; round < 6; ++round) {
    await(pipe_->send({}, source.buffers()).result);
    const Operation<void> received = pipe_->receive(await(pipe_->next()), target.buffers());
    static_cast<void>(received.result.wait_for(round * round * 500us));
    pipe_->stop_receiving(received.result);
    await(received.released);
    target.scribble();
    echo(*pipe_, gpu(1), gpu(0), 8);
    EXPECT_EQ(target.differences_from_scribble(), "");
  }
}

TEST_P(EveryChannel, ReportsADeviceThatHasFailed) {
  if (!simulated()) GTEST_SKIP() << "only the stand-in fails on request";
  const Payload source = payload_on(gpu(1), gpu(0), {kLarge});
  const Stall stall = [&] {
#ifdef __SANITIZE_ADDRESS__
    // CUDA drops the calls that wait on a failed device, without a word to whoever could free them.
    const __lsan::ScopedDisabler never_freed;
#endif
    return source.stall();
  }();
  const Operation<void> sent = pipe_->send({}, source.buffers());
  STANDIN_FIND(standin_fail_device)(gpu(1).index);
  EXPECT_THAT(ending(sent.result), HasSubstr("illegal memory access"));
  await(sent.released);
}

}  // namespace
}  // namespace tensorway::test
