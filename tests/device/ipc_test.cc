// cuda_ipc's caches, and memory that it cannot export.

#include "device/gpus.h"

namespace tensorway::test {
namespace {

constexpr std::size_t kMiB = std::size_t{1} << 20;

class Ipc : public OnGpus {
 protected:
  /// Straight from the driver, as a framework gets it.
  static Buffer allocate(std::size_t size, bool exportable) {
    CUdeviceptr address = 0;
    driver().with_device(gpu(0), [&] {
      EXPECT_EQ(exportable ? STANDIN_FIND(cuMemAlloc)(&address, size)
                           : STANDIN_FIND(cuMemAllocAsync)(&address, size, nullptr),
                CUDA_SUCCESS);
    });
    return {reinterpret_cast<void*>(address), size, nullptr, gpu(0)};
  }

  static void free(const Buffer& buffer) {
    driver().with_device(gpu(0), [&] {
      EXPECT_EQ(STANDIN_FIND(cuMemFree)(reinterpret_cast<CUdeviceptr>(buffer.data)), CUDA_SUCCESS);
    });
  }

  static std::size_t free_memory() {
    std::size_t available = 0;
    std::size_t total = 0;
    driver().with_device(gpu(0), [&] { STANDIN_FIND(cuMemGetInfo)(&available, &total); });
    return available;
  }

  /// Has `pieces` hold fresh contents, and requires the echo to have them too.
  void expect_echo(std::vector<Buffer> pieces) {
    std::vector<std::size_t> sizes;
    sizes.reserve(pieces.size());
    for (const Buffer& piece : pieces) sizes.push_back(piece.size);
    const Payload contents = payload_on(gpu(0), gpu(0), sizes);
    const Payload target = payload_on(gpu(0), gpu(0), sizes);
    contents.fill(++key_);
    finish_work(gpu(0), {});
    for (std::size_t i = 0; i < pieces.size(); ++i) {
      pieces[i].stream = contents.buffers()[i].stream;
      driver().copy(pieces[i].data, contents.buffers()[i].data, sizes[i], gpu(0), pieces[i].stream);
    }
    await(pipe_.send({}, pieces).released);
    await(pipe_.receive(await(pipe_.next()), target.buffers()).result);
    EXPECT_EQ(target.differences(key_), "");
  }

  static Buffer part_of(Buffer whole, std::size_t offset, std::size_t size) {
    whole.data = whole.bytes().data() + offset;
    whole.size = size;
    return whole;
  }

  const Settings settings_{"channels=cuda_ipc"};
  Peer peer_{{}, settings_};
  Context context_ = make_context(settings_);
  Pipe pipe_ = context_.connect(peer_.url());
  std::uint64_t key_ = 0;
};

TEST_F(Ipc, SendsPartsOfSeveralAllocations) {
  const Buffer first = allocate(4 * kMiB, true);
  const Buffer second = allocate(4 * kMiB, true);
  expect_echo(
      {part_of(first, 3, 100), part_of(second, kMiB + 1, 3 * kMiB - 1), part_of(first, 2 * kMiB, kMiB)});
  EXPECT_EQ(use_of(pipe_, "cuda_ipc").bytes_staged, 0);
}

TEST_F(Ipc, CopiesOnceAndExportsAndOpensEachAllocationOnce) {
  if (!simulated()) GTEST_SKIP() << "only the stand-in counts calls";
  const Buffer source = allocate(kMiB, true);
  const Buffer target = allocate(kMiB, true);
  const auto round = [&] {
    await(pipe_.send({}, {&source, 1}).result);
    await(pipe_.receive(await(pipe_.next()), {&target, 1}).result);
  };
  round();
  const StandinCounters before = counters();
  for (int i = 0; i < 50; ++i) round();
  const StandinCounters after = counters();
  EXPECT_EQ(after.device_to_device_bytes - before.device_to_device_bytes, 50 * kMiB);
  EXPECT_EQ(after.device_to_host_bytes + after.host_to_device_bytes, 0);
  EXPECT_EQ(after.ipc_exports, before.ipc_exports);
  // The peer takes turns with a few buffers, and one of those may have gone idle.
  EXPECT_LT(after.ipc_opens - before.ipc_opens, 10);
}

TEST_F(Ipc, GivesFreedMemoryBackWithoutFurtherTraffic) {
  constexpr std::size_t kSize = 256 * kMiB;
  const Buffer source = allocate(kSize, true);
  expect_echo({part_of(source, 0, 8)});
  const std::size_t before = free_memory();
  free(source);
  until([&] { return free_memory() >= before + kSize / 2; });
  if (simulated()) until([] { return counters().ipc_closes == counters().ipc_opens; });
  expect_echo({allocate(8, true)});
}

TEST_F(Ipc, ClosesItsMappingsWithThePipe) {
  if (!simulated()) GTEST_SKIP() << "only the stand-in counts calls";
  expect_echo({allocate(kMiB, true)});
  context_.close();
  EXPECT_GT(counters().ipc_opens, 0);
  EXPECT_EQ(counters().ipc_closes, counters().ipc_opens);
}

TEST_F(Ipc, CanBeToldToKeepIdleMappings) {
  if (!simulated()) GTEST_SKIP() << "only the stand-in counts calls";
  Context keeper = make_context({"channels=cuda_ipc", "cuda_ipc_close_idle=false"});
  Pipe kept = keeper.connect(peer_.url());
  echo(kept, gpu(0), gpu(0), 8);
  const std::uint64_t open = counters().ipc_opens;
  // Those of another peer, which are younger, go first.
  const Peer other({}, settings_);
  Pipe swept = context_.connect(other.url());
  echo(swept, gpu(0), gpu(0), 8);
  until([&] { return counters().ipc_closes >= counters().ipc_opens - open; });
  EXPECT_EQ(counters().ipc_opens - counters().ipc_closes, open);
  keeper.close();
  EXPECT_EQ(counters().ipc_opens, counters().ipc_closes);
}

TEST_F(Ipc, IsNotMisledByAnAddressThatRecurs) {
  for (const std::size_t size : {4 * kMiB, 4 * kMiB, 8 * kMiB, 2 * kMiB, 4 * kMiB}) {
    const Buffer source = allocate(size, true);
    expect_echo({part_of(source, 0, kMiB)});
    free(source);
  }
}

TEST_F(Ipc, StagesOnTheDeviceWhatCannotBeExportedAndSaysSo) {
  // More than all staging buffers hold.
  const Buffer pooled = allocate(130 * kMiB + 1, false);
  const Buffer plain = allocate(kMiB, true);
  testing::internal::CaptureStderr();
  expect_echo({part_of(pooled, 1, 7)});
  expect_echo({plain, pooled});
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_THAT(log, HasSubstr("cannot be exported"));
  EXPECT_EQ(std::ranges::count(log, '\n'), 1);
  EXPECT_EQ(use_of(pipe_, "cuda_ipc").bytes_staged, 7 + plain.size + pooled.size);

  if (!simulated()) return;
  const StandinCounters before = counters();
  await(pipe_.send({}, {&pooled, 1}).result);
  EXPECT_EQ(counters().device_to_host_bytes, before.device_to_host_bytes);
}

TEST_F(Ipc, ReleasesAStagedTransferWheneverItTimesOut) {
  const Buffer pooled = allocate(100 * kMiB, false);
  finish_work(gpu(0), {});
  for (int round = 0; round < 6; ++round) {
    const Operation<void> sent = pipe_.send({}, {&pooled, 1}, {.timeout = round * round * 4ms});
    EXPECT_THAT(ending(sent.result), testing::AnyOf("ok", is("TimedOut")));
    await(sent.released);
  }
  await(pipe_.send(bytes_of("last")).result);
  while (text_of(await(pipe_.next())) != "last") {
  }
  expect_echo({pooled});
}

}  // namespace
}  // namespace tensorway::test
