#pragma once

#include <cuda.h>

#include <thread>

#include "pipe/fixtures.h"
#include "standin/standin.h"

namespace tensorway::test {

using conformance::Stall;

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

/// Why this build lacks the channel. Empty if it has it.
std::string missing(const std::string& channel);

/// NCCL refuses two ranks on one GPU, unless they seem to be on different hosts. This makes every process
/// that starts from now on, and this one if it has yet to use NCCL, another host than those that started
/// before.
void pose_as_another_host();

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
