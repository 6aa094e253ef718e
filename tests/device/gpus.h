#pragma once

#include <cuda.h>

#include <thread>

#include "pipe/fixtures.h"
#include "standin/standin.h"

namespace tensorway::test {

using conformance::Stall;

inline constexpr std::size_t kMiB = std::size_t{1} << 20;

inline constexpr char kConnections[] = "CUDA_DEVICE_MAX_CONNECTIONS";
inline constexpr char kStandinDevices[] = "STANDIN_DEVICES";

/// As the first base of a fixture, it sets a variable before the driver or a peer can read it.
template <const char* Name, int Value>
struct Setting {
  Setting() { setenv(Name, std::to_string(Value).c_str(), 1); }
};

/// Skips without a GPU or the stand-in. Each case has a process of its own under CTest, and some rely on
/// that.
class OnGpus : public testing::Test {
 protected:
  void SetUp() override;
};

/// Skips on a real GPU too.
class OnStandin : public OnGpus {
 protected:
  void SetUp() override;
};

/// For a case in which GPU work has to pass a stream that is blocked. That takes hardware queues to spare.
template <typename Fixture>
class WithOwnQueues : Setting<kConnections, 32>, public Fixture {};

DeviceDriver& driver();
bool simulated();
StandinCounters counters();

/// The last one, if there are fewer.
Device gpu(std::size_t index);

inline Payload payload_on(Device device, Device target, const std::vector<std::size_t>& sizes) {
  return Payload(sizes, 0, conformance::Layout::kScattered, {device, target, &driver()});
}

/// Throws unless `size` bytes that go from `here` to the echoing peer's `there` come back intact.
void echo(Pipe& pipe, Device here, Device there, std::size_t size);

/// Blocks a new stream, as a collective might, until the result is dropped or `limit` has passed.
Stall block_a_stream(Device device, Clock::duration limit);

/// Why this build lacks the channel. Empty if it has it.
std::string missing(const std::string& channel);

/// NCCL refuses two ranks on one GPU, unless they seem to be on different hosts. So this starts a peer
/// that seems to have a host of its own.
std::unique_ptr<Peer> start_peer(const Settings& flags, const Settings& settings);

template <typename Condition>
void until(Condition condition) {
  for (const Clock::time_point end = Clock::now() + kPatience; !condition();
       std::this_thread::sleep_for(1ms)) {
    if (Clock::now() > end) throw std::runtime_error("a condition never came true");
  }
}

inline void finish_work(Device device, Stream stream) {
  const std::shared_ptr<Event> end = driver().record(device, stream);
  until([&] { return !end || end->done(); });
}

}  // namespace tensorway::test
