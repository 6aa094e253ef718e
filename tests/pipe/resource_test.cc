// What a context holds, and gives back: descriptors, threads, memory and processor time.

#include <sys/wait.h>
#include <unistd.h>

#include <cstring>
#include <ctime>
#include <filesystem>
#include <fstream>
#include <thread>

#include "pipe/fixtures.h"
#include "pipe/sockets.h"

namespace tensorway::test {
namespace {

std::size_t shared_mappings() {
  std::size_t count = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) count += line.find("memfd:") != std::string::npos ? 1 : 0;
  return count;
}

/// A joined thread stays listed for a moment, but has let go of the address space by then.
std::size_t running_threads() {
  std::size_t count = 0;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::size_t pages = 0;
    std::ifstream(task.path() / "statm") >> pages;
    count += pages > 0 ? 1 : 0;
  }
  return count;
}

class Resources : public OnEveryBackend {
 protected:
  Peer peer_{{}, settings_};
};

TEST_P(Resources, AllGoWithTheContext) {
  const auto use_a_context = [&] {
    Context context = make_context(settings_);
    const Listener listener = context.listen();
    Pipe pipe = context.connect(peer_.url());
    echo(pipe, kLarge);
    pipe.send({}, Payload({kLarge}).buffers());
  };
  // libuv and the sanitizers keep a little for the life of the process.
  use_a_context();
  const auto descriptors = open_descriptors();
  const std::size_t threads = running_threads();
  for (int i = 0; i < 5; ++i) use_a_context();
  EXPECT_EQ(open_descriptors(), descriptors);
  EXPECT_LT(running_threads(), threads + 5) << "each context leaves a thread";
  EXPECT_EQ(shared_mappings(), 0);
}

TEST_P(Resources, AnIdleContextSleeps) {
  // Further stripes would still be opening after the echo.
  settings_.emplace_back("stripes=1");
  Context context = make_context(settings_);
  Pipe pipe = context.connect(peer_.url());
  echo(pipe, 200'000);
  const std::clock_t start = std::clock();
  EXPECT_FALSE(pipe.next().wait_for(200ms));
  std::this_thread::sleep_for(200ms);
  // Processor time, which a busy machine does not inflate. A thread that kept polling would use 200 ms.
  EXPECT_LT(std::clock() - start, CLOCKS_PER_SEC / 50);
}

TEST_P(Resources, AForkedChildFindsThemClosedAndLeavesTheParentsAlone) {
  // A further stripe could still be in its handshake, and the child would inherit OpenSSL's locks as held.
  settings_.emplace_back("stripes=1");
  const auto foreign = open_descriptors();
  std::optional context = make_context(settings_);
  std::optional listener = context->listen();
  std::optional pipe = context->connect(peer_.url());
  echo(*pipe, kLarge);
  const auto pending = listener->accept();

  std::fflush(nullptr);
  const pid_t child = fork();
  if (child == 0) {
    alarm(kPatience.count());
    for (const auto& entry : open_descriptors()) {
      EXPECT_TRUE(foreign.contains(entry.first) || !entry.second.starts_with("socket:")) << entry.first;
    }
    EXPECT_THROW(pipe->send({}), Closed);
    EXPECT_THROW((void)pipe->next(), Closed);
    EXPECT_THROW((void)listener->accept(), Closed);
    EXPECT_THROW((void)context->connect(peer_.url()), Closed);
    EXPECT_THROW(pending.get(), Closed);
    pipe.reset();
    listener.reset();
    context.reset();
    // ThreadSanitizer does not support new threads after a fork.
    if (!kThreadSanitizer) {
      EXPECT_NO_THROW({
        Context own = make_context(settings_);
        Pipe fresh = own.connect(peer_.url());
        echo(fresh, kLarge);
      });
    }
    std::fflush(nullptr);
    _exit(HasFailure() ? 1 : 0);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  echo(*pipe, kLarge);
}

INSTANTIATE_TEST_SUITE_P(Context, Resources, testing::ValuesIn(backends_between_processes()),
                         testing::PrintToStringParamName());

TEST(Allocate, GivesAlignedMemoryThatOutlivesTheContext) {
  std::vector<Buffer> buffers;
  {
    Context context = make_context();
    for (const std::size_t size : std::vector<std::size_t>{0, 1, 63, 4097, 200'000, 1 << 20, 1 << 20,
                                                           1'200'000, 1'200'001, 2 << 20, kLarge}) {
      buffers.push_back(context.allocate(size));
      EXPECT_EQ(buffers.back().size, size);
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(buffers.back().data) % 64, 0);
      std::ranges::fill(buffers.back().bytes(), static_cast<std::byte>(size));
    }
  }
  for (const Buffer& buffer : buffers) {
    EXPECT_EQ(std::ranges::count(buffer.bytes(), static_cast<std::byte>(buffer.size)), buffer.size);
  }
}

TEST(Allocate, ReusesALargeBufferOnlyOnceItsLastOwnerHasGone) {
  Context context = make_context();
  Buffer first = context.allocate(kLarge);
  const void* address = first.data;
  auto owner = std::exchange(first, {}).owner;
  const Buffer second = context.allocate(kLarge);
  EXPECT_NE(second.data, address);
  owner.reset();
  EXPECT_EQ(context.allocate(kLarge).data, address);
}

TEST(Allocate, ReportsAnImpossibleSize) {
  Context context = make_context();
  EXPECT_THROW((void)context.allocate(std::size_t{1} << 60), Overloaded);
  EXPECT_THROW((void)context.allocate(SIZE_MAX), Overloaded);
}

}  // namespace
}  // namespace tensorway::test
