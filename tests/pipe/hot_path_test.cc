// What a small message must not cost. These count events; none of them measures time.

#include <linux/seccomp.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "conformance/seccomp.h"
#include "pipe/fixtures.h"

namespace {
thread_local std::size_t allocations = 0;
std::atomic<int> trapped_calls = 0;
}  // namespace

// Not inlined, or the compiler sees `free` on the result of `new` and warns.
[[gnu::noinline]] void* operator new(std::size_t size) {
  ++allocations;
  if (void* block = std::malloc(std::max<std::size_t>(size, 1))) return block;
  throw std::bad_alloc();
}
[[gnu::noinline]] void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(std::max<std::size_t>(size, 1));
}
[[gnu::noinline]] void operator delete(void* block) noexcept { std::free(block); }
[[gnu::noinline]] void operator delete(void* block, std::size_t /*size*/) noexcept { std::free(block); }

namespace tensorway::test {
namespace {

class HotPath : public testing::TestWithParam<const char*> {};

TEST_P(HotPath, SteadyRoundTripsDoNotAllocate) {
  const Settings settings = Backends{GetParam(), "basic"}.settings();
  const Peer peer({}, settings);
  Context context = make_context(settings);
  Pipe pipe = context.connect(peer.url());
  const Payload payload({8, 4096});
  const auto allocations_in = [&](int rounds) {
    const std::size_t before = allocations;
    for (int i = 0; i < rounds; ++i) {
      pipe.send(bytes_of("ping"), payload.buffers()).released.get();
      pipe.receive(pipe.next().get(), payload.buffers()).released.get();
    }
    return allocations - before;
  };
  EXPECT_GT(allocations_in(1000), 0) << "warming up allocates, so the counter must have seen that";
  // Which threads take part is up to the scheduler, and each fills its pools once, with up to 16 blocks of a
  // size. Anything that a message allocated would count 20,000 times.
  EXPECT_LT(allocations_in(20'000), 1000);
}

INSTANTIATE_TEST_SUITE_P(Pipe, HotPath, testing::Values("tcp", "shm"),
                         [](const auto& named) { return std::string(named.param); });

TEST(SharedMemory, SendingToAPeerThatIsAwakeMakesNoSystemCall) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "the sanitizer probes memory by writing it to a pipe";
#endif
  const Peer peer({});
  Context context = make_context();
  Pipe pipe = context.connect(peer.url());
  echo(pipe, 8);
  // A frozen peer that has been woken once cannot go back to sleep, which is how a polling one looks.
  peer.freeze();
  await(pipe.send({}).result);

  ASSERT_NE(std::signal(SIGSYS, [](int) { ++trapped_calls; }), SIG_ERR);
  int while_sending = -1;
  int with_one_write = -1;
  std::thread([&] {
    const Payload payload({64});
    filter_system_calls(
        {SYS_read, SYS_write, SYS_readv, SYS_writev, SYS_sendto, SYS_sendmsg, SYS_recvfrom, SYS_recvmsg},
        SECCOMP_RET_TRAP);
    for (int i = 0; i < 200; ++i) pipe.send(bytes_of("ping"), payload.buffers()).result.get();
    while_sending = trapped_calls;
    syscall(SYS_write, -1, nullptr, 0);
    with_one_write = trapped_calls;
  }).join();
  EXPECT_EQ(while_sending, 0);
  EXPECT_EQ(with_one_write, while_sending + 1) << "the filter catches nothing";
}

}  // namespace
}  // namespace tensorway::test
