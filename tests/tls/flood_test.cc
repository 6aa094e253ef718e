// What strangers can cost a listener, over tcp and over tls.

#include <sys/resource.h>
#include <sys/socket.h>

#include <fstream>
#include <list>

#include "pipe/fixtures.h"
#include "pipe/sockets.h"
#include "tls/certificates.h"

namespace tensorway::test {
namespace {

std::size_t descriptors_of(pid_t process) {
  return std::distance(std::filesystem::directory_iterator("/proc/" + std::to_string(process) + "/fd"), {});
}

std::size_t peak_kib_of(pid_t process) {
  std::ifstream status("/proc/" + std::to_string(process) + "/status");
  for (std::string word; status >> word && word != "VmHWM:";) {
  }
  std::size_t kib = 0;
  EXPECT_TRUE(status >> kib);
  return kib;
}

class Flood : public testing::TestWithParam<std::string> {};

TEST_P(Flood, CostsAWorkerWith1024DescriptorsLittleAndLetsRealPeersThrough) {
  constexpr std::size_t kProbes = 1100;
  constexpr std::size_t kStrangers = kProbes + 600;
  std::size_t queue = 0;
  std::ifstream("/proc/sys/net/core/somaxconn") >> queue;
  if (queue <= kStrangers) GTEST_SKIP() << "the kernel does not queue that many connections";
  rlimit own{};
  ASSERT_EQ(getrlimit(RLIMIT_NOFILE, &own), 0);
  if (own.rlim_max < kStrangers + 100) GTEST_SKIP() << "this process may not have that many descriptors";
  own.rlim_cur = own.rlim_max;
  ASSERT_EQ(setrlimit(RLIMIT_NOFILE, &own), 0);

  Authority authority;
  const Settings settings = authority.settings({"transports=" + GetParam(), "channels=basic"});
  Peer worker({}, settings);
  const rlimit usual{1024, 1024};
  ASSERT_EQ(prlimit(worker.pid(), RLIMIT_NOFILE, &usual, nullptr), 0);
  Context context = make_context(settings);
  Pipe early = context.connect(worker.url());
  echo(early, 8);
  const std::size_t descriptors = descriptors_of(worker.pid());
  [[maybe_unused]] const std::size_t kib = peak_kib_of(worker.pid());

  // All wait in the kernel's queue at once. After the probes, half say nothing and half stop after a few
  // bytes.
  worker.freeze();
  std::list<Socket> strangers;
  for (std::size_t i = 0; i < kStrangers; ++i) {
    const Socket& stranger = strangers.emplace_back(AF_INET);
    stranger.connect(port_of(worker.url()));
    if (i < kProbes) stranger.write("GET / HTTP/1.0\r\n\r\n");
    if (i >= kProbes && i % 2 == 0) stranger.write(GetParam() == "tls" ? "\x16\x03\x01\x3f\xff" : "TENS");
  }
  worker.thaw();
  // This one is behind the flood in the kernel's queue, as are both side connections.
  Pipe late = context.connect(worker.url());
  std::size_t most = 0;
  do {
    echo(early, 8);
    most = std::max(most, descriptors_of(worker.pid()));
  } while (!late.connected().wait_for(20ms));
  // Before the echoes, whose buffers are not the flood's cost.
  [[maybe_unused]] const std::size_t flooded_kib = peak_kib_of(worker.pid());
  echo(early, 1 << 20);
  echo(late, 1 << 20);

  EXPECT_TRUE(strangers.front().is_hung_up_on());
  EXPECT_TRUE(std::next(strangers.begin(), kProbes)->is_hung_up_on());
  // The 128 handshakes, and those that have ended but are not closed yet.
  EXPECT_LE(most, descriptors + 3 * 128);
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
  // As many, each with TLS's 128 KiB of read-ahead and its session. All the strangers would take 300 MiB.
  EXPECT_LT(flooded_kib - kib, 3 * 128 * 192);
#endif
  EXPECT_EQ(worker.finish(), "") << "strangers are not worth a warning";
}

INSTANTIATE_TEST_SUITE_P(Listen, Flood, testing::Values("tcp", "tls"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace tensorway::test
