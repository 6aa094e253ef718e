#include "device/gpus.h"

#include <future>

#include "tensorway/backend/attempt.h"
#include "tensorway/backend/channel.h"

namespace tensorway::test {

void OnGpus::SetUp() {
  if (const Failure failure = attempt(ErrorKind::kInvalidArgument, driver))
    GTEST_SKIP() << "no GPU: " << failure->what();
  setenv("NCCL_SOCKET_IFNAME", "lo", 1);
}

void OnStandin::SetUp() {
  if (!simulated()) GTEST_SKIP() << "it needs the stand-in for the CUDA driver, which CTest provides";
  // Not a skip: that would hide a broken plugin.
  driver();
}

DeviceDriver& driver() {
  static DeviceDriver& cuda = builtin_registry().driver(DeviceType::kCuda);
  return cuda;
}

bool simulated() { return STANDIN_FIND(standin_counters) != nullptr; }

StandinCounters counters() {
  StandinCounters now{};
  STANDIN_FIND(standin_counters)(&now);
  return now;
}

Device gpu(std::size_t index) {
  return {DeviceType::kCuda, static_cast<std::uint8_t>(std::min(index, driver().device_count() - 1))};
}

void echo(Pipe& pipe, Device here, Device there, std::size_t size) {
  const Payload source = payload_on(here, there, {size});
  const Payload target = payload_on(here, there, {size});
  source.fill(size);
  await(pipe.send({}, source.buffers()).result);
  await(pipe.receive(await(pipe.next()), target.buffers()).result);
  if (const std::string found = target.differences(size); !found.empty()) throw std::runtime_error(found);
}

Stall block_a_stream(Device device, Clock::duration limit) {
  CUstream stream = nullptr;
  driver().with_device(device, [&] { STANDIN_FIND(cuStreamCreate)(&stream, CU_STREAM_NON_BLOCKING); });
  auto end = std::make_shared<std::promise<void>>();
  driver().call(device, {stream}, [ended = end->get_future().share(), limit] { ended.wait_for(limit); });
  return end;
}

std::string missing(const std::string& channel) {
  const Failure failure = attempt(ErrorKind::kInvalidArgument,
                                  [&] { builtin_registry().channel(channel).prepare(make_config()); });
  return failure && std::string_view(failure->what()).find("this tensorway lacks") != std::string::npos
             ? failure->what()
             : "";
}

std::unique_ptr<Peer> start_peer(const Settings& flags, const Settings& settings) {
  static int count = 0;
  const std::string own = std::to_string(getpid());
  setenv("NCCL_HOSTID", (own + "-" + std::to_string(++count)).c_str(), 1);
  auto peer = std::make_unique<Peer>(flags, settings);
  setenv("NCCL_HOSTID", own.c_str(), 1);
  return peer;
}

}  // namespace tensorway::test
