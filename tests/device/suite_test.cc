// Every conformance case on every channel for device memory that one host can run. `ucx` takes two.

#include "conformance/server.h"
#include "device/gpus.h"

namespace tensorway::test {
namespace {

constexpr int kCpu = -1;

struct Path {
  std::string transport;
  /// The first is under test.
  std::string channels;
  int device = 0;
  int peer_device = 0;

  [[nodiscard]] std::string channel() const { return channels.substr(0, channels.find(',')); }

  friend std::ostream& operator<<(std::ostream& out, const Path& path) {
    const auto name = [](int index) { return index == kCpu ? "cpu" : "gpu" + std::to_string(index); };
    return out << path.channel() << '_' << path.transport << '_' << name(path.device) << '_'
               << name(path.peer_device);
  }
};

using Parameter = std::tuple<Path, std::string>;

class DeviceConformance : public OnGpus, public testing::WithParamInterface<Parameter> {
 protected:
  DeviceConformance() {
    // In these, another transfer has to pass the stream that is blocked.
    if (std::get<std::string>(GetParam()).starts_with("slow_")) Setting<kConnections, 32>();
  }
};

TEST_P(DeviceConformance, Passes) {
  const auto& [path, name] = GetParam();
  if (const std::string reason = missing(path.channel()); !reason.empty()) GTEST_SKIP() << reason;

  const auto device = [](int index) { return index == kCpu ? Device() : gpu(index); };
  conformance::Options options{.seed = static_cast<std::uint64_t>(GTEST_FLAG_GET(random_seed)),
                               .transport = path.transport,
                               .channel = path.channel(),
                               .device = device(path.device),
                               .peer_device = device(path.peer_device)};
  if (kThreadSanitizer) options.max_bytes /= 4;
  const Settings settings = Backends{path.transport, path.channels}.settings();
  std::unique_ptr<Peer> peer;
  if (path.channel() != "local") peer = start_peer({"--conformance"}, settings);

  Context context(builtin_registry(), make_config(settings));
  Context other(builtin_registry(), context.config());
  const Server server(other);
  const auto verdict =
      conformance::drive(context, builtin_registry(), peer ? peer->url() : server.url(), name, options);
  EXPECT_TRUE(verdict.passed) << verdict.failure;
}

const std::vector<Path> kPaths{
    {"shm", "cuda_ipc", 0, 1}, {"shm", "cuda_staged,shm", 0, 1}, {"tcp", "cuda_staged,basic", kCpu, 0},
    {"tcp", "nccl", 0, 1},     {"shm", "local", 0, 1},           {"shm", "local", kCpu, 0}};

INSTANTIATE_TEST_SUITE_P(
    Device, DeviceConformance,
    testing::Combine(testing::ValuesIn(kPaths),
                     testing::ValuesIn(conformance::case_names({.device = {DeviceType::kCuda}}))),
    [](const auto& info) {
      return testing::PrintToString(std::get<0>(info.param)) + "_" + std::get<1>(info.param);
    });

}  // namespace
}  // namespace tensorway::test
