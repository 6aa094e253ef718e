// The driver's cache of device memory: how much it holds, and who waits when it gives some back.

#include <future>

#include "device/gpus.h"

namespace tensorway::test {
namespace {

/// These watch the free memory of the whole GPU.
class DeviceCache : public OnGpus {
 protected:
  static std::size_t free_memory() {
    std::size_t available = 0;
    std::size_t total = 0;
    driver().with_device(gpu(0), [&] { STANDIN_FIND(cuMemGetInfo)(&available, &total); });
    return available;
  }

  static void allocate_and_drop(std::size_t count, std::size_t size) {
    std::vector<Buffer> buffers;
    while (buffers.size() < count) buffers.push_back(driver().allocate(gpu(0), size, {}));
  }
};

using DeviceCacheBesideABlockedStream = WithOwnQueues<DeviceCache>;

TEST_F(DeviceCacheBesideABlockedStream, KeepsAGibibyteAtMostAndMakesNobodyWaitForThat) {
  if (std::getenv("STANDIN_EXCLUSIVE_FREES") != nullptr) GTEST_SKIP() << "such a driver makes everybody wait";
  const std::size_t before = free_memory();
  Stall collective = block_a_stream(gpu(0), 2 * kPatience);
  const auto user = std::async(std::launch::async, [] {
    allocate_and_drop(3, 384 * kMiB);
    allocate_and_drop(1, 3 * kMiB);
  });
  EXPECT_EQ(user.wait_for(kPatience), std::future_status::ready);
  collective.reset();
  until([&] { return free_memory() + 1024 * kMiB >= before; });
}

TEST_F(DeviceCache, IsEmptiedOnRequest) {
  Context context = make_context();
  const Buffer kept = driver().allocate(gpu(0), 8, {});
  const std::size_t before = free_memory();
  allocate_and_drop(2, 16 * kMiB);
  EXPECT_LE(free_memory() + 32 * kMiB, before);
  context.empty_cache();
  EXPECT_GE(free_memory(), before);
}

TEST_F(DeviceCache, IsEmptiedOfThePipesMemoryTooWhenAContextCloses) {
  const Settings settings{"channels=cuda_ipc"};
  Peer peer({}, settings);
  Context context = make_context(settings);
  Pipe pipe = context.connect(peer.url());
  echo(pipe, gpu(0), gpu(0), 8);
  allocate_and_drop(1, 128 * kMiB);
  peer.freeze();
  const std::size_t before = free_memory();
  peer.thaw();
  context.close();
  // The block, and the outboxes of both ends, of which the peer's goes to the peer's cache.
  until([&] { return free_memory() >= before + 128 * kMiB; });
  until([&] {
    context.empty_cache();
    return free_memory() >= before + 192 * kMiB;
  });
}

TEST_F(DeviceCache, NeverAsksAForeignStreamNorReusesItsBlock) {
  Context context = make_context();
  const auto address_after = [](CUstream stream, bool destroy) {
    const Buffer buffer = driver().allocate(gpu(0), 16 * kMiB, {});
    driver().record_foreign_use(buffer, {stream});
    if (destroy) driver().with_device(gpu(0), [&] { STANDIN_FIND(cuStreamDestroy)(stream); });
    return buffer.data;
  };
  auto* const foreign = static_cast<CUstream>(driver().new_stream(gpu(0)).handle);
  const std::size_t before = free_memory();
  const void* const first = address_after(CU_STREAM_LEGACY, false);
  EXPECT_EQ(address_after(foreign, true), first);
  const void* const second = address_after(CU_STREAM_PER_THREAD, false);
  EXPECT_NE(second, first);
  EXPECT_THAT(address_after(nullptr, false), Not(testing::AnyOf(first, second)));
  context.empty_cache();
  EXPECT_GE(free_memory(), before);
}

}  // namespace
}  // namespace tensorway::test
