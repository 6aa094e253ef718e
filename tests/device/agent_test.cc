// An agent's device maps and streams, on the runtime that tensorway brings itself.

#include <future>
#include <set>

#include "device/gpus.h"
#include "rpc/group.h"

namespace tensorway::rpc::test {
namespace {

using conformance::Stall;
using conformance::stall;
using tensorway::test::await;
using tensorway::test::driver;
using tensorway::test::finish_work;
using tensorway::test::gpu;
using testing::AllOf;
using testing::HasSubstr;
using testing::StartsWith;

/// Ample for work that wrongly does not wait.
constexpr Clock::duration kChance = 50ms;

/// Pinned, so that no copy makes the host wait. It lasts as long as the process.
const Buffer& on_host(const std::string& text) {
  const auto* buffer = new Buffer(driver().allocate_pinned(gpu(0), text.size()));
  static std::mutex mutex;
  static auto& all = *new std::vector<const Buffer*>;
  const std::lock_guard lock(mutex);
  text.copy(static_cast<char*>(buffer->data), text.size());
  return *all.emplace_back(buffer);
}

/// Enqueues on the current stream.
void copy(const Buffer& target, const Buffer& source) {
  const Device device = target.device.is_cpu() ? source.device : target.device;
  driver().copy(target.data, source.data, source.size, device, driver().current_stream(device));
}

Buffer allocate(Device device, std::size_t size) {
  return driver().allocate(device, size, driver().current_stream(device));
}

Buffer upload(Device device, const std::string& text) {
  Buffer tensor = allocate(device, text.size());
  copy(tensor, on_host(text));
  return tensor;
}

std::string download(const Buffer& tensor) {
  if (tensor.device.is_cpu() || tensor.size == 0) return std::string(contents(tensor));
  const Buffer& text = on_host(std::string(tensor.size, '?'));
  copy(text, tensor);
  finish_work(tensor.device, driver().current_stream(tensor.device));
  return std::string(contents(text));
}

Stall stall_current(Device device) { return stall(driver(), device, driver().current_stream(device)); }

/// Gives the thread a stream that the agents do not have.
class OwnStream {
 public:
  explicit OwnStream(Device device) : device_(device), outer_(driver().current_stream(device)) {
    CUstream made = nullptr;
    driver().with_device(device, [&] { STANDIN_FIND(cuStreamCreate)(&made, CU_STREAM_NON_BLOCKING); });
    driver().set_current_stream(device, {made});
  }
  ~OwnStream() { driver().set_current_stream(device_, outer_); }

 private:
  Device device_;
  Stream outer_;
};

/// w0 calls w1. Their devices differ if there are two.
class DeviceAgent : public tensorway::test::OnGpus {
 protected:
  static Group group_with(const DeviceMap& map, const std::vector<Device>& callees) {
    return {2, Config::defaults(), [&](WorkerId id) {
              return id == 0 ? AgentOptions{.device_maps = {{"w1", map}}} : AgentOptions{.devices = callees};
            }};
  }
  static Group mapped_group() { return group_with({{gpu(0), gpu(1)}}, {gpu(1)}); }

  static Message call(Group& group, MessageType type, std::vector<Buffer> tensors, SendOptions options = {}) {
    return await(group[0].call(1, {type, "", std::move(tensors)}, options).result);
  }
};

using DeviceAgentBesideABlockedStream = tensorway::test::WithOwnQueues<DeviceAgent>;

TEST_F(DeviceAgent, PlacesRequestsByTheMapAndResponsesByItsInverse) {
  Group group = mapped_group();
  group[1].handle(kAsk, [](const Message& request, const WorkerInfo&) {
    Message response = answer(request);
    for (const Buffer& tensor : request.tensors)
      response.payload += to_string(tensor.device) + "=" + download(tensor) + " ";
    response.tensors = {upload(gpu(1), "made there"), request.tensors[0], request.tensors[1],
                        request.tensors[2]};
    return response;
  });
  group.start();
  const Message response = call(group, kAsk, {upload(gpu(0), "gpu"), tensor_of("cpu"), allocate(gpu(0), 0)});
  const std::string there = to_string(gpu(1));
  EXPECT_EQ(response.payload, there + "=gpu cpu=cpu " + there + "= ");
  std::string found;
  for (const Buffer& tensor : response.tensors)
    found += to_string(tensor.device) + "=" + download(tensor) + " ";
  EXPECT_EQ(found, "cuda:0=made there cuda:0=gpu cpu=cpu cuda:0= ");
}

TEST_F(DeviceAgent, ACallMayBringAMapOfItsOwn) {
  Group group = mapped_group();
  group.start();
  const auto call_back = [&](const Delivery& delivery) {
    return group[1].call(0, {kEcho, "", {upload(gpu(1), "gradient")}}, {}, delivery);
  };
  EXPECT_THAT(outcome([&] { call_back({}); }), HasSubstr("no device map says where it goes"));
  EXPECT_THAT(outcome([&] {
                call_back({DeviceMap{{gpu(1), gpu(0)}, {Device(), gpu(0)}}});
              }),
              HasSubstr("1-to-1"));
  const Buffer returned = await(call_back({DeviceMap{{gpu(1), gpu(0)}}}).result).tensors.at(0);
  EXPECT_EQ(returned.device, gpu(1));
  EXPECT_EQ(download(returned), "gradient");
}

TEST_F(DeviceAgent, MapsTheCpuToAGpu) {
  Group group = group_with({{Device(), gpu(0)}}, {gpu(0)});
  group[1].handle(kAsk, [](const Message& request, const WorkerInfo&) {
    return Message{response_type(kAsk), to_string(request.tensors[0].device), request.tensors};
  });
  group.start();
  const Message response = call(group, kAsk, {tensor_of("up and down")});
  EXPECT_EQ(response.payload, "cuda:0");
  EXPECT_EQ(contents(response.tensors[0]), "up and down");
}

TEST_F(DeviceAgent, NamesTheDeviceAndTheFixForWhatIsNotMapped) {
  Group unmapped = group_with({}, {gpu(0)});
  unmapped[1].handle(kAsk, [](const Message& request, const WorkerInfo&) {
    return Message{response_type(request.type), "", {upload(gpu(0), "x")}};
  });
  unmapped.start();
  EXPECT_THAT(outcome([&] { call(unmapped, kEcho, {upload(gpu(0), "x")}); }),
              AllOf(StartsWith("InvalidArgument"), HasSubstr("cuda:0"), HasSubstr("\"w1\""),
                    HasSubstr("set_device_map")));
  EXPECT_THAT(outcome([&] { call(unmapped, kAsk, {}); }),
              AllOf(HasSubstr("cuda:0"), HasSubstr("set_device_map")));
  EXPECT_EQ(outcome([&] { call(unmapped, kEcho, {tensor_of("x")}); }), "ok");

  Group unlisted = group_with({{gpu(0), gpu(0)}}, {});
  unlisted.start();
  EXPECT_THAT(outcome([&] { call(unlisted, kEcho, {upload(gpu(0), "x")}); }),
              HasSubstr("cuda:0 is not one of the devices of worker \"w1\""));
}

TEST(DeviceMaps, MustBeOneToOneAndForAWorkerOfTheGroup) {
  const Device first{DeviceType::kCuda, 0};
  const Device second{DeviceType::kCuda, 1};
  EXPECT_THAT(outcome([&] {
                Group(1, Config::defaults(),
                      AgentOptions{.device_maps = {{"w0", {{first, first}, {second, first}}}}});
              }),
              AllOf(StartsWith("InvalidArgument"), HasSubstr("both cuda:0 and cuda:1")));
  Group group(1, Config::defaults(), AgentOptions{.device_maps = {{"nobody", {{first, first}}}}});
  EXPECT_THAT(outcome([&] { group.start(); }), HasSubstr("\"nobody\", but no such worker"));
}

TEST_F(DeviceAgent, ACallWaitsForTheCallersStreamButTheCallerDoesNot) {
  Group group = mapped_group();
  group.start();
  const OwnStream own(gpu(0));
  const Buffer tensor = upload(gpu(0), "stale");
  const Buffer& fresh = on_host("fresh");
  call(group, kEcho, {tensor});

  Stall slow = stall_current(gpu(0));
  copy(tensor, fresh);
  const Future<Message> response = group[0].call(1, {kEcho, "", {tensor}}).result;
  call(group, kEcho, {tensor_of("overtakes")});
  EXPECT_FALSE(response.wait_for(kChance));
  slow.reset();
  EXPECT_EQ(download(await(response).tensors[0]), "fresh");
}

TEST_F(DeviceAgent, ARequestThatWaitsForItsStreamHoldsNoReceiveWindow) {
  Group group = mapped_group();
  group[1].handle(kOther, [](const Message& request, const WorkerInfo&) { return answer(request); });
  group.start();
  const OwnStream own(gpu(0));
  const Buffer whole_window = allocate(gpu(0), Config::defaults().receive_window);
  call(group, kOther, {upload(gpu(0), "x")});

  Stall collective = stall_current(gpu(0));
  const Future<Message> held_up = group[0].call(1, {kOther, "", {whole_window}}).result;
  // Too large to travel inline, or in the window for small messages.
  EXPECT_EQ(outcome([&] { call(group, kOther, {tensor_of(std::string(2 * kMiB, 'x'))}, {.timeout = 10s}); }),
            "ok");
  EXPECT_FALSE(held_up.done());
  collective.reset();
  await(held_up);
}

TEST_F(DeviceAgent, AResponseWaitsForTheHandlersStream) {
  Group group = mapped_group();
  std::promise<Stall> slow;
  group[1].handle(kAsk, [&, &fresh = on_host("fresh")](const Message& request, const WorkerInfo&) {
    slow.set_value(stall_current(gpu(1)));
    copy(request.tensors[0], fresh);
    return Message{response_type(kAsk), "", request.tensors};
  });
  group.start();
  call(group, kEcho, {upload(gpu(0), "stale")});
  const Future<Message> response = group[0].call(1, {kAsk, "", {upload(gpu(0), "stale")}}).result;
  Stall held = slow.get_future().get();
  EXPECT_FALSE(response.wait_for(kChance));
  held.reset();
  EXPECT_EQ(download(await(response).tensors[0]), "fresh");
}

TEST_F(DeviceAgentBesideABlockedStream, KeepsARequestsMemoryUntilTheHandlersStreamHasReadIt) {
  Group group = mapped_group();
  const Buffer& seen = on_host("?????");
  std::promise<std::pair<Stall, Stream>> slow;
  group[1].handle(kAsk, [&](const Message& request, const WorkerInfo&) {
    slow.set_value({stall_current(gpu(1)), request.tensors[0].stream});
    copy(seen, request.tensors[0]);
    return answer(request);
  });
  group[1].handle(kOther, [](const Message& request, const WorkerInfo&) { return answer(request); });
  group.start();
  const Buffer first = upload(gpu(0), "first");
  const Buffer later = upload(gpu(0), "later");
  // Fills the allocator's cache: a driver may wait for all its streams when it allocates.
  call(group, kOther, std::vector(8, later));

  call(group, kAsk, {first}, {.lane = 1});
  auto [held, stream] = slow.get_future().get();
  for (int round = 0; round < 3; ++round) call(group, kOther, std::vector(4, later), {.lane = 2});
  held.reset();
  finish_work(gpu(1), stream);
  EXPECT_EQ(contents(seen), "first");
}

TEST_F(DeviceAgentBesideABlockedStream, AnArrivalWaitsForNoStreamOfThePool) {
  Group group = mapped_group();
  group[1].handle(kOther, [](const Message& request, const WorkerInfo&) { return answer(request); });
  group.start();
  const OwnStream own(gpu(0));
  const Buffer tensor = upload(gpu(0), "x");
  call(group, kOther, {tensor});
  std::vector<Stall> collectives;
  collectives.reserve(8);
  for (int i = 0; i < 8; ++i) collectives.push_back(stall(driver(), gpu(1), driver().pool_stream(gpu(1))));
  EXPECT_EQ(outcome([&] { call(group, kOther, {tensor}, {.timeout = 10s}); }), "ok");
}

TEST_F(DeviceAgent, HandlersOfALaneShareAStreamAndOthersTakeTurns) {
  Group group = mapped_group();
  group[1].handle(kAsk, [](const Message& request, const WorkerInfo&) {
    return answer(request,
                  std::to_string(reinterpret_cast<std::uintptr_t>(driver().current_stream(gpu(1)).handle)));
  });
  group.start();
  const auto streams_on = [&](Lane lane) {
    std::set<std::string> streams;
    for (int round = 0; round < 8; ++round) streams.insert(call(group, kAsk, {}, {.lane = lane}).payload);
    EXPECT_FALSE(streams.contains("0"));
    return streams.size();
  };
  EXPECT_EQ(streams_on(3), 1);
  EXPECT_GT(streams_on(kNoLane), 4);
}

TEST_F(DeviceAgent, AHandoverOrdersTheTakersStreamBehindTheMakers) {
  Group group = mapped_group();
  const OwnStream maker(gpu(0));
  const Buffer result = upload(gpu(0), "stale");
  const Buffer& fresh = on_host("fresh");
  const Buffer& seen = on_host("?????");
  finish_work(gpu(0), result.stream);
  Stall slow = stall_current(gpu(0));
  copy(result, fresh);
  const Streams::Handover handover(group[0].streams(), {result});

  const OwnStream taker(gpu(0));
  handover.take();
  copy(seen, result);
  std::this_thread::sleep_for(kChance);
  slow.reset();
  finish_work(gpu(0), driver().current_stream(gpu(0)));
  EXPECT_EQ(contents(seen), "fresh");
}

TEST_F(DeviceAgent, AHandoverKeepsTheMemoryUntilTheTakersStreamHasReadIt) {
  Group group = mapped_group();
  const OwnStream maker(gpu(0));
  Buffer result = upload(gpu(0), "first");
  const void* const address = result.data;
  const Stream makers = result.stream;
  static_cast<void>(allocate(gpu(0), 5));
  finish_work(gpu(0), makers);
  std::optional<Streams::Handover> handover(std::in_place, group[0].streams(),
                                            std::vector<Buffer>(1, std::exchange(result, {})));

  const OwnStream taker(gpu(0));
  const Stall slow = stall_current(gpu(0));
  handover->take();
  handover.reset();
  EXPECT_NE(driver().allocate(gpu(0), 5, makers).data, address);
}

/// Hands out one block again and again, as soon as it is free, while its last user's work is still in the
/// stream. A framework's caching allocator does that too.
class EagerRuntime final : public DeviceRuntime {
 public:
  std::size_t device_count() override { return driver().device_count(); }
  Stream current_stream(Device device) override { return driver().current_stream(device); }
  void set_current_stream(Device device, Stream stream) override {
    driver().set_current_stream(device, stream);
  }
  Stream pool_stream(Device device) override { return driver().pool_stream(device); }
  std::shared_ptr<Event> record(Device device, Stream stream) override {
    return driver().record(device, stream);
  }
  void wait(Device device, Stream stream, const Event& event) override {
    driver().wait(device, stream, event);
  }
  void record_use(const Buffer& /*buffer*/, Stream /*stream*/) override {}

  Buffer allocate(Device device, std::size_t size, Stream stream) override {
    slow.set_value(stall(driver(), device, stream));
    driver().copy(block_.data, stale_.data, size, device, stream);
    return {block_.data, size, block_.owner, device, stream};
  }

  std::promise<Stall> slow;

 private:
  const Buffer block_ = driver().allocate(gpu(1), 5, {});
  const Buffer& stale_ = on_host("stale");
};

TEST_F(DeviceAgent, AnArrivalWaitsForTheLastUserOfItsMemory) {
  EagerRuntime runtime;
  Group group(2, Config::defaults(), [&](WorkerId id) {
    return id == 0 ? AgentOptions{.device_maps = {{"w1", {{gpu(0), gpu(1)}}}}}
                   : AgentOptions{.devices = {gpu(1)}, .runtime = &runtime};
  });
  group[1].handle(kAsk, [](const Message& request, const WorkerInfo&) {
    return answer(request, download(request.tensors[0]));
  });
  group.start();
  const Future<Message> response = group[0].call(1, {kAsk, "", {upload(gpu(0), "fresh")}}).result;
  Stall held = runtime.slow.get_future().get();
  EXPECT_FALSE(response.wait_for(kChance));
  held.reset();
  EXPECT_EQ(await(response).payload, "fresh");
}

}  // namespace
}  // namespace tensorway::rpc::test
