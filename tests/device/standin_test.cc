// The stand-ins are only worth their passes if they punish what a real driver might.

#include <future>
#include <set>

#include "device/gpus.h"

namespace tensorway::test {
namespace {

class Standin : Setting<kConnections, 4>, public OnStandin {
 protected:
  void SetUp() override {
    OnStandin::SetUp();
    GTEST_FLAG_SET(death_test_style, "threadsafe");
  }

  static CUdeviceptr address_of(const Buffer& buffer) { return reinterpret_cast<CUdeviceptr>(buffer.data); }
};

TEST_F(Standin, TheHostFaultsOnADevicePointer) {
  const Buffer buffer = driver().allocate(gpu(0), 1, {});
  EXPECT_DEATH(*static_cast<volatile char*>(buffer.data) = 1, "");
}

TEST_F(Standin, StreamsOvertakeEachOtherUnlessAnEventOrdersThem) {
  const Buffer cell = driver().allocate(gpu(0), 1, {});
  const Buffer values = driver().allocate_pinned(gpu(0), 2);
  const auto bytes = values.bytes();
  const auto overtakings = [&](bool ordered) {
    int count = 0;
    for (int round = 1; round <= 100; ++round) {
      const Stream writer = driver().pool_stream(gpu(0));
      const Stream reader = driver().pool_stream(gpu(0));
      bytes[0] = static_cast<std::byte>(round);
      driver().copy(cell.data, &bytes[0], 1, gpu(0), writer);
      const std::shared_ptr<Event> written = driver().record(gpu(0), writer);
      if (ordered && written) driver().wait(gpu(0), reader, *written);
      driver().copy(&bytes[1], cell.data, 1, gpu(0), reader);
      for (const Stream stream : {writer, reader}) finish_work(gpu(0), stream);
      count += bytes[0] != bytes[1] ? 1 : 0;
    }
    return count;
  };
  EXPECT_EQ(overtakings(true), 0);
  // The unordered copies are a data race, as on a GPU.
  if (!kThreadSanitizer) {
    EXPECT_GT(overtakings(false), 0);
  }
}

TEST_F(Standin, AWaitBindsToTheRecordOfItsTime) {
  const Stream first = driver().pool_stream(gpu(0));
  const Stream second = driver().pool_stream(gpu(0));
  const Stall slow = conformance::stall(driver(), gpu(0), first);
  driver().with_device(gpu(0), [&] {
    CUevent event = nullptr;
    STANDIN_FIND(cuEventCreate)(&event, CU_EVENT_DISABLE_TIMING);
    STANDIN_FIND(cuStreamWaitEvent)(static_cast<CUstream>(second.handle), event, 0);
    STANDIN_FIND(cuEventRecord)(event, static_cast<CUstream>(first.handle));
    finish_work(gpu(0), second);
    EXPECT_EQ(STANDIN_FIND(cuEventQuery)(event), CUDA_ERROR_NOT_READY);
  });
}

TEST_F(Standin, RefusesWhatTheDriverRefuses) {
  CUdeviceptr pooled = 0;
  EXPECT_EQ(STANDIN_FIND(cuMemAlloc)(&pooled, 1), CUDA_ERROR_INVALID_CONTEXT);
  const Buffer buffer = driver().allocate(gpu(0), 1, {});
  driver().with_device(gpu(0), [&] {
    CUipcMemHandle handle{};
    ASSERT_EQ(STANDIN_FIND(cuIpcGetMemHandle)(&handle, address_of(buffer)), CUDA_SUCCESS);
    EXPECT_NE(STANDIN_FIND(cuIpcOpenMemHandle)(&pooled, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS),
              CUDA_SUCCESS);
    ASSERT_EQ(STANDIN_FIND(cuMemAllocAsync)(&pooled, 1, nullptr), CUDA_SUCCESS);
    EXPECT_NE(STANDIN_FIND(cuIpcGetMemHandle)(&handle, pooled), CUDA_SUCCESS);
    CUevent event = nullptr;
    EXPECT_NE(STANDIN_FIND(cuEventCreate)(&event, CU_EVENT_INTERPROCESS), CUDA_SUCCESS);
  });
}

TEST_F(Standin, AnInterprocessEventOrdersTwoProcesses) {
  const Stream stream = driver().pool_stream(gpu(0));
  CUevent event = nullptr;
  CUipcEventHandle handle{};
  constexpr const char* kHandle = "STANDIN_TEST_EVENT";
  // The child of a death test runs this from the top, with the parent's environment.
  const char* const inherited = std::getenv(kHandle);
  // Adding a variable moves the environment, so it is added before a stream's thread reads that.
  setenv(kHandle, "", 0);
  const auto query_in_child = [&] {
    for (std::size_t i = 0; i < sizeof handle; ++i)
      handle.reserved[i] = static_cast<char>(std::stoi(std::string(inherited + 2 * i, 2), nullptr, 16));
    driver().with_device(gpu(0), [&] {
      if (STANDIN_FIND(cuIpcOpenEventHandle)(&event, handle) != CUDA_SUCCESS) _exit(2);
      _exit(STANDIN_FIND(cuEventQuery)(event) == CUDA_SUCCESS ? 0 : 1);
    });
  };
  Stall slow = conformance::stall(driver(), gpu(0), stream);
  driver().with_device(gpu(0), [&] {
    STANDIN_FIND(cuEventCreate)(&event, CU_EVENT_INTERPROCESS | CU_EVENT_DISABLE_TIMING);
    STANDIN_FIND(cuEventRecord)(event, static_cast<CUstream>(stream.handle));
    STANDIN_FIND(cuIpcGetEventHandle)(&handle, event);
  });
  std::string text;
  for (const char byte : handle.reserved)
    text += {"0123456789abcdef"[(byte >> 4) & 15], "0123456789abcdef"[byte & 15]};
  if (inherited == nullptr) setenv(kHandle, text.c_str(), 1);
  EXPECT_EXIT(query_in_child(), testing::ExitedWithCode(1), "");
  slow.reset();
  finish_work(gpu(0), stream);
  EXPECT_EXIT(query_in_child(), testing::ExitedWithCode(0), "");
}

TEST_F(Standin, WorkThatWaitsHoldsUpItsHardwareQueue) {
  const auto work_on_a_new_stream = [&] {
    const Stream stream = driver().new_stream(gpu(0));
    driver().call(gpu(0), stream, [] {});
    return stream;
  };
  const Stream blocked = driver().new_stream(gpu(0));
  Stall slow = conformance::stall(driver(), gpu(0), blocked);
  // Work that runs is out of the queue.
  for (int i = 0; i < 7; ++i) finish_work(gpu(0), work_on_a_new_stream());
  const std::shared_ptr<Event> behind = driver().record(gpu(0), blocked);
  const Stream sharing = work_on_a_new_stream();
  for (int i = 0; i < 3; ++i) finish_work(gpu(0), work_on_a_new_stream());
  EXPECT_NE(driver().record(gpu(0), sharing), nullptr);
  slow.reset();
  finish_work(gpu(0), sharing);
}

TEST_F(Standin, SmallAllocationsOccupyTwoMebibytesTogether) {
  driver().with_device(gpu(0), [] {
    const auto occupied = [] {
      std::size_t available = 0;
      std::size_t total = 0;
      STANDIN_FIND(cuMemGetInfo)(&available, &total);
      return total - available;
    };
    std::array<CUdeviceptr, 2> small{};
    for (CUdeviceptr& address : small) STANDIN_FIND(cuMemAlloc)(&address, 512);
    for (const CUdeviceptr address : small) {
      EXPECT_EQ(occupied(), 2 * kMiB);
      STANDIN_FIND(cuMemFree)(address);
    }
    EXPECT_EQ(occupied(), 0);
  });
}

#if CUDA_VERSION >= 13000
TEST_F(Standin, ShufflesABatchAndRefusesItOnTheLegacyStream) {
  const Buffer cell = driver().allocate(gpu(0), 1, {});
  const Buffer values = driver().allocate_pinned(gpu(0), 65);
  std::vector<CUdeviceptr> targets(64, address_of(cell));
  std::vector<CUdeviceptr> sources;
  for (std::size_t i = 0; i < 64; ++i) {
    values.bytes()[i] = static_cast<std::byte>(i);
    sources.push_back(address_of(values) + i);
  }
  std::vector<std::size_t> sizes(64, 1);
  const auto batch_on = [&](void* stream) {
    CUmemcpyAttributes attributes{};
    attributes.srcAccessOrder = CU_MEMCPY_SRC_ACCESS_ORDER_STREAM;
    std::size_t first = 0;
    return STANDIN_FIND(cuMemcpyBatchAsync)(targets.data(), sources.data(), sizes.data(), 64, &attributes,
                                            &first, 1, static_cast<CUstream>(stream));
  };
  const Stream stream = driver().pool_stream(gpu(0));
  std::set<std::byte> last_to_land;
  driver().with_device(gpu(0), [&] {
    EXPECT_EQ(batch_on(nullptr), CUDA_ERROR_INVALID_VALUE);
    for (int round = 0; round < 8; ++round) {
      ASSERT_EQ(batch_on(stream.handle), CUDA_SUCCESS);
      driver().copy(&values.bytes()[64], cell.data, 1, gpu(0), stream);
      finish_work(gpu(0), stream);
      last_to_land.insert(values.bytes()[64]);
    }
  });
  EXPECT_GT(last_to_land.size(), 1);
}
#endif

TEST_F(Standin, CanHaveAFreeHoldUpOtherThreads) {
  setenv("STANDIN_EXCLUSIVE_FREES", "1", 1);
  CUdeviceptr address = 0;
  driver().with_device(gpu(0), [&] { STANDIN_FIND(cuMemAlloc)(&address, 1); });
  Stall slow = block_a_stream(gpu(0), kPatience);
  const std::jthread freeing([&] {
    driver().with_device(gpu(0), [&] { STANDIN_FIND(cuMemFree)(address); });
  });
  until([] { return counters().frees == 1; });
  const auto query = std::async(std::launch::async, [] { return driver().record(gpu(0), {}); });
  EXPECT_EQ(query.wait_for(50ms), std::future_status::timeout);
  slow.reset();
}

TEST_F(Standin, AbortsOnFreeingWhatAnotherProcessMaps) {
  const auto misbehave = [] {
    const Peer peer({}, {"channels=cuda_ipc"});
    Context context = make_context({"channels=cuda_ipc"});
    Pipe pipe = context.connect(peer.url());
    const Buffer memory = driver().allocate(gpu(0), 2 * kMiB, {});
    const Exposure exposure = context.expose({memory});
    await(pipe.send({}, {&memory, 1}).result);
    driver().with_device(gpu(0), [&] { STANDIN_FIND(cuMemFree)(address_of(memory)); });
  };
  EXPECT_DEATH(misbehave(), "freed while another process maps it");
}

TEST_F(Standin, AbortsOnADriverCallFromAHostFunction) {
  const auto misbehave = [] {
    driver().call(gpu(0), {}, [] { static_cast<void>(driver().record(gpu(0), {})); });
    finish_work(gpu(0), {});
  };
  EXPECT_DEATH(misbehave(), "a host function called");
}

TEST_F(Standin, AbortsOnACopyFromMemoryThatWasFreed) {
  const auto misbehave = [] {
    const Buffer target = driver().allocate(gpu(0), 1, {});
    const Stream stream = driver().pool_stream(gpu(0));
    Stall slow = conformance::stall(driver(), gpu(0), stream);
    driver().with_device(gpu(0), [&] {
      CUdeviceptr source = 0;
      STANDIN_FIND(cuMemAllocAsync)(&source, 1, nullptr);
      driver().copy(target.data, reinterpret_cast<void*>(source), 1, gpu(0), stream);
      STANDIN_FIND(cuMemFreeAsync)(source, nullptr);
    });
    finish_work(gpu(0), {});
    slow.reset();
    finish_work(gpu(0), stream);
  };
  EXPECT_DEATH(misbehave(), "after its memory was freed");
}

}  // namespace
}  // namespace tensorway::test
