// What cuda_ipc lets a peer map, and for how long.

#include "device/gpus.h"

namespace tensorway::test {
namespace {

class Ipc : public OnGpus {
 protected:
  /// Straight from the driver, as a framework gets it. Its last owner frees it.
  static Buffer allocate(std::size_t size, bool exportable = true) {
    CUdeviceptr address = 0;
    driver().with_device(gpu(0), [&] {
      EXPECT_EQ(exportable ? STANDIN_FIND(cuMemAlloc)(&address, size)
                           : STANDIN_FIND(cuMemAllocAsync)(&address, size, nullptr),
                CUDA_SUCCESS);
    });
    const std::shared_ptr<void> owner(reinterpret_cast<void*>(address), [address](void* /*same*/) {
      driver().with_device(gpu(0), [&] { EXPECT_EQ(STANDIN_FIND(cuMemFree)(address), CUDA_SUCCESS); });
    });
    return {owner.get(), size, owner, gpu(0)};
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
    const Operation<void> received = pipe_.receive(await(pipe_.next()), target.buffers());
    await(received.result);
    // Or one of the context's threads might be the one to free the target, which calls the driver.
    await(received.released);
    EXPECT_EQ(target.differences(key_), "");
  }

  /// What this end's device copies in order to send `source`. The echo is dropped.
  std::uint64_t copied_to_send(const Buffer& source) {
    const std::uint64_t before = counters().device_to_device_bytes;
    await(pipe_.send({}, {&source, 1}).result);
    await(pipe_.next());
    return counters().device_to_device_bytes - before;
  }

  /// Exposes a new allocation and has the peer map it. The exposure is its only owner.
  std::pair<Exposure, std::weak_ptr<void>> lend() {
    const Buffer memory = allocate(2 * kMiB);
    Exposure exposure = context_.expose({memory});
    expect_echo({part_of(memory, 0, 8)});
    return {std::move(exposure), memory.owner};
  }

  static Buffer part_of(Buffer whole, std::size_t offset, std::size_t size) {
    whole.data = whole.bytes().data() + offset;
    whole.size = size;
    return whole;
  }

  /// ThreadSanitizer takes many seconds to fill the default.
  static constexpr std::size_t kOutbox = (kThreadSanitizer ? 8 : 64) * kMiB;
  const Settings settings_{"channels=cuda_ipc,shm", "cuda_ipc_outbox=" + std::to_string(kOutbox)};
  Peer peer_{{}, settings_};
  Context context_ = make_context(settings_);
  Pipe pipe_ = context_.connect(peer_.url());
  std::uint64_t key_ = 0;
};

using IpcBesideABlockedStream = WithOwnQueues<Ipc>;

TEST_F(Ipc, LetsTheOwnerFreeWhatItHasSent) {
  for (const std::size_t size : {4 * kMiB, 4 * kMiB, std::size_t{512}, 8 * kMiB})
    expect_echo({allocate(size)});
}

TEST_F(Ipc, SendsAnyMemoryThroughTheOutbox) {
  // More than the outbox holds.
  const Buffer pooled = allocate(kOutbox + kOutbox / 8 + 1, false);
  const Buffer plain = allocate(4 * kMiB);
  expect_echo({part_of(plain, 3, 100), pooled, part_of(plain, kMiB + 1, 3 * kMiB - 1)});
  EXPECT_EQ(use_of(pipe_, "cuda_ipc").bytes_staged, 0);
}

TEST_F(Ipc, ExportsOpensAndClosesNothingAfterItsFirstTransfer) {
  if (!simulated()) GTEST_SKIP() << "only the stand-in counts calls";
  expect_echo({allocate(8)});
  const StandinCounters before = counters();
  for (std::size_t size = 8; size <= 8 * kMiB; size *= 16) expect_echo({allocate(size)});
  EXPECT_EQ(counters().ipc_exports, before.ipc_exports);
  EXPECT_EQ(counters().ipc_opens, before.ipc_opens);
  EXPECT_EQ(counters().ipc_closes, 0);
}

TEST_F(IpcBesideABlockedStream, GoesOnAfterAPause) {
  const Payload source = payload_on(gpu(0), gpu(0), {8});
  const auto round = [&] {
    await(pipe_.send({}, source.buffers()).result);
    await(pipe_.receive(await(pipe_.next()), source.buffers()).result);
  };
  round();
  const Stall collective = block_a_stream(gpu(0), 2 * kPatience);
  // The pause is what is tested: no idle time may start anything that waits for the device.
  std::this_thread::sleep_for(1200ms);
  EXPECT_NO_THROW(round());
  EXPECT_EQ(simulated() ? counters().synchronizations : 0, 0);
}

TEST_F(IpcBesideABlockedStream, ClosesItsContext) {
  expect_echo({allocate(8)});
  const Stall collective = block_a_stream(gpu(0), 2 * kPatience);
  const Clock::time_point start = Clock::now();
  context_.close();
  EXPECT_LT(Clock::now() - start, kPatience) << "it has waited for the stream";
}

TEST_F(Ipc, AFrozenPeerHoldsUpNoOther) {
  const Buffer large = allocate(kOutbox + kOutbox / 4);
  expect_echo({part_of(large, 0, 8)});
  Peer other({}, settings_);
  Pipe stuck = context_.connect(other.url());
  echo(stuck, gpu(0), gpu(0), 8);
  const Operation<void> sent = stuck.send({}, {&large, 1});
  other.freeze();
  expect_echo({allocate(kMiB)});
  other.kill();
  await(sent.released);
}

TEST_F(Ipc, EnqueuesManySmallBuffersInAFewCalls) {
  if (!simulated() || CUDA_VERSION < 13000) GTEST_SKIP() << "it needs the stand-in, and CUDA 13's batches";
  const Payload source = payload_on(gpu(0), gpu(0), std::vector<std::size_t>(1000, 4096));
  const Payload target = payload_on(gpu(0), gpu(0), std::vector<std::size_t>(1000, 4096));
  source.fill(1);
  const std::uint64_t before = counters().copy_calls;
  await(pipe_.send({}, source.buffers()).result);
  await(pipe_.receive(await(pipe_.next()), target.buffers()).result);
  EXPECT_EQ(counters().copy_calls - before, 4);
  EXPECT_EQ(target.differences(1), "");
}

TEST_F(Ipc, ReleasesATransferWheneverItTimesOut) {
  const Buffer large = allocate(kOutbox + kOutbox / 8);
  for (int round = 0; round < 6; ++round) {
    const Operation<void> sent = pipe_.send({}, {&large, 1}, {.timeout = round * round * 4ms});
    EXPECT_THAT(ending(sent.result), testing::AnyOf("ok", is("TimedOut")));
    await(sent.released);
  }
  await(pipe_.send(bytes_of("last")).result);
  while (text_of(await(pipe_.next())) != "last") {
  }
  expect_echo({large});
}

TEST_F(Ipc, ClosesItsMappingsWithThePipe) {
  if (!simulated()) GTEST_SKIP() << "only the stand-in counts calls";
  expect_echo({allocate(kMiB)});
  pipe_.close();
  EXPECT_EQ(counters().ipc_opens, 1);
  until([] { return counters().ipc_closes == 1; });
}

TEST_F(Ipc, SendsPartsOfSeveralExposures) {
  const Buffer first = allocate(4 * kMiB);
  const Buffer second = allocate(4 * kMiB);
  const Exposure both = context_.expose({part_of(first, 0, kMiB), second});
  const Exposure rest = context_.expose({part_of(first, kMiB, 3 * kMiB)});
  const std::vector parts{part_of(first, 3, 100), part_of(second, kMiB + 1, 3 * kMiB - 1),
                          part_of(first, 2 * kMiB, kMiB)};
  expect_echo(parts);
  // Nor does it matter if something is not exposed, or only in part.
  expect_echo({parts[1], allocate(8)});
  expect_echo({first});
  EXPECT_EQ(use_of(pipe_, "cuda_ipc").bytes_staged, 0);
}

TEST_F(Ipc, CopiesOnceWhileMemoryIsExposed) {
  if (!simulated()) GTEST_SKIP() << "only the stand-in counts bytes";
  const Buffer source = allocate(2 * kMiB);
  for (int round = 0; round < 2; ++round) {
    EXPECT_EQ(copied_to_send(source), source.size);
    const std::uint64_t exports = counters().ipc_exports;
    Exposure exposure = context_.expose({source});
    EXPECT_EQ(copied_to_send(source), 0);
    EXPECT_EQ(copied_to_send(part_of(source, 5, 7)), 0);
    EXPECT_EQ(counters().ipc_exports, exports + 1);
    await(exposure.revoke());
  }
  // Nothing would keep this allocated.
  const Exposure unowned = context_.expose({{source.data, source.size, nullptr, source.device}});
  until([&] { return source.owner.use_count() == 1; });
  EXPECT_EQ(copied_to_send(source), source.size);
}

TEST_F(Ipc, SaysSoWhenExposedMemoryCannotBeExported) {
  const std::vector unfit{allocate(2 * kMiB, false), allocate(512)};
  const Exposure exposure = context_.expose(unfit);
  testing::internal::CaptureStderr();
  for (const Buffer& memory : unfit) expect_echo({memory});
  const std::string log = testing::internal::GetCapturedStderr();
  EXPECT_THAT(log, HasSubstr("cannot be exported"));
  EXPECT_EQ(std::ranges::count(log, '\n'), 1);
  EXPECT_EQ(use_of(pipe_, "cuda_ipc").bytes_staged, 2 * kMiB + 512);
}

// In the next three, the stand-in aborts if the memory is freed while the peer maps it.

TEST_F(Ipc, KeepsRevokedMemoryUntilThePeerHasLetGo) {
  auto [exposure, memory] = lend();
  peer_.freeze();
  await(exposure.revoke());
  EXPECT_FALSE(memory.expired());
  peer_.thaw();
  until([&memory = memory] { return memory.expired(); });
  expect_echo({allocate(8)});
}

TEST_F(Ipc, KeepsExposedMemoryBeyondItsContextUntilThePeerHasDied) {
  auto [exposure, memory] = lend();
  peer_.freeze();
  pipe_.close();
  await(exposure.revoke());
  context_.close();
  EXPECT_FALSE(memory.expired());
  peer_.kill();
  until([&memory = memory] { return memory.expired(); });
}

TEST_F(Ipc, GetsExposedMemoryBackWheneverItIsRevoked) {
  for (int round = 0; round < 20; ++round) {
    std::optional<Buffer> source = allocate(2 * kMiB);
    const std::weak_ptr<void> memory = source->owner;
    Exposure exposure = context_.expose({*source});
    const Operation<void> sent = pipe_.send({}, {&*source, 1});
    source.reset();
    static_cast<void>(sent.result.wait_for(round * round * 10us));
    await(exposure.revoke());
    await(sent.result);
    await(pipe_.next());
    until([&] { return memory.expired(); });
  }
}

}  // namespace
}  // namespace tensorway::test
