// A live pipe against a peer that says anything: the handshake, the greeting, frames, heartbeats,
// descriptors, the control messages of channels, and the segments of a stream. Every operation must end, and
// release its memory.

#include <algorithm>
#include <array>

#include "fuzz/fake_peer.h"
#include "tensorway/backend/registered_memory.h"
#include "tensorway/context.h"

namespace tensorway::fuzz {
namespace {

enum PipeAction : std::uint8_t { kSend, kReceive, kDiscard, kClose, kAwaitExpiry, kPipeActions };
/// The first byte of a `kSend`'s body.
enum SendFlags : std::uint8_t {
  kBulk = 1,
  kToGpu = 2,
  kOnLane = 4,
  kExpires = 8,
  kFourBuffers = 16,
  kFromGpu = 32,
  /// From cuda:1, and at an odd address, which `cuda_ipc` cannot export.
  kUnexportable = 64,
  /// Declared long-lived, until the next send.
  kLongLived = 128,
};

/// Of `striped`. The last is short enough for a script to send.
constexpr std::size_t kThreeSegments = (2 << 20) + 3;

/// Uses a pipe as the script says.
class PipeUser {
 public:
  explicit PipeUser(Pipe pipe) : pipe_(std::move(pipe)) {}

  void act(std::uint8_t action, std::string_view body) {
    if (action == kSend) return send(take<std::uint8_t>(body));
    if (action == kClose) return pipe_.close();
    if (action == kAwaitExpiry)
      return check(!expiring_.valid() || expiring_.wait_for(std::chrono::seconds(20)),
                   "a send ends at its time-out");
    if (!next_.valid()) next_ = pipe_.next();
    if (!next_.done() || next_.failure()) return;
    Descriptor descriptor = std::exchange(next_, {}).get();
    if (action == kReceive) receive(std::move(descriptor));
  }

  /// Once the peer has gone. Returns whether a message was received.
  bool finish() {
    check(pipe_.info().channels.size() <= kUcx + 1, "a pipe has only channels that this end configured");
    pipe_.close();
    for (const Operation<void>& operation : operations_) {
      check(operation.result.wait_for(std::chrono::seconds(20)), "every operation has a result");
      check(operation.released.wait_for(std::chrono::seconds(20)), "every operation releases its buffers");
    }
    return std::ranges::any_of(receipts_, [](const Future<void>& receipt) { return !receipt.failure(); });
  }

 private:
  void send(std::uint8_t flags) {
    std::vector buffers((flags & kFourBuffers) != 0 ? 4 : 1,
                        heap_buffer((flags & kBulk) != 0 ? kMaxInlineBytes + 1 : 8));
    if ((flags & kToGpu) != 0) buffers[0].target = Device{DeviceType::kCuda};
    if ((flags & kFromGpu) != 0) buffers[0].device = Device{DeviceType::kCuda};
    if ((flags & kUnexportable) != 0) {
      buffers[0].device = Device{DeviceType::kCuda, 1};
      buffers[0].data = &buffers[0].bytes()[1];
      --buffers[0].size;
    }
    declaration_ = (flags & kLongLived) != 0 ? RegisteredMemory::declare(buffers) : nullptr;
    SendOptions options{.lane = (flags & kOnLane) != 0 ? 1U : kNoLane};
    if ((flags & kExpires) != 0) options.timeout = std::chrono::milliseconds(2);
    operations_.push_back(pipe_.send({}, buffers, options));
    if (options.timeout) expiring_ = operations_.back().result;
  }

  void receive(Descriptor descriptor) {
    std::vector<Buffer> targets;
    for (const BufferInfo& info : descriptor.buffers()) {
      if (info.size > 64 << 10 && info.size != kThreeSegments) return;
      targets.push_back(heap_buffer(info.size));
      targets.back().device = info.target;
    }
    operations_.push_back(pipe_.receive(std::move(descriptor), targets));
    receipts_.push_back(operations_.back().result);
  }

  Pipe pipe_;
  std::shared_ptr<void> declaration_;
  Future<Descriptor> next_;
  Future<void> expiring_;
  std::vector<Future<void>> receipts_;
  std::vector<Operation<void>> operations_;
};

bool run_pipe(std::string_view input) {
  static FakePeer peer;
  static const Registry registry = peer.registry();
  static Context context(registry, FakePeer::config(registry));
  Listener listener = context.listen("fake://door");
  const auto mode = take<std::uint8_t>(input);
  peer.begin(mode);

  std::optional<PipeUser> user;
  const Future<Pipe> accepted = listener.accept();
  if ((mode & kPeerDials) == 0) user.emplace(context.connect("fake://peer"));
  peer.play(input, [&](std::uint8_t action, std::string_view body) {
    if (!user && accepted.done()) user.emplace(std::move(accepted.get()));
    if (user) user->act(action % kPipeActions, body);
  });
  peer.vanish();
  return user && user->finish();
}

std::string user(PipeAction action, std::uint8_t flags = 0) { return step(Step::kUser, action, u8(flags)); }
std::string start(std::uint64_t id, Slot slot) { return frame(2, u64(id), slot); }
/// Of `basic`.
std::string answer(std::uint64_t id, std::uint64_t word) { return frame(8, u64(id) + u64(word)); }
std::string give_up(Slot slot) { return frame(5, "", slot) + frame(6, u8(3) + u8(6) + text("no"), slot); }

std::vector<std::string> pipe_seeds() {
  const std::string dial = u8(0);
  const std::string opening = "TENSORWY" + u32(1) + u32(1) + std::string(16, 'n');
  const std::string bulk = message("", entry(3, false) + entry(2, false));
  const std::string offer = frame(8,
                                  u8(2) + u64(0) + u64(kPeerMemory + 8) + u64(kPeerGeneration) +
                                      u64(kPeerMemory + 16) + u64(3) + u64(kPeerMemory + 32) + u64(2),
                                  kCma);
  const std::string invitation = u8(2) + text("other") + std::string(16, 't');
  return {
      u8(kOwnHandshake) + step(Step::kBytes, 0, opening + u32(1) + std::string(32, 'p')),
      u8(kOwnHandshake | kPeerDials) + step(Step::kBytes, 0, opening + std::string(48, '\0')),
      u8(kOwnGreeting) + user(kSend, kFourBuffers | kBulk) + user(kSend, kBulk | kExpires) +
          user(kAwaitExpiry) + step(Step::kCounted, 0, greeting()) +
          step(Step::kCounted, 0, invitation + text("nowhere")) +
          step(Step::kCounted, 0, invitation + text("there")) + step(Step::kControl, 1) + message("moved") +
          user(kReceive),
      u8(kOwnGreeting | kPeerDials) + step(Step::kCounted, 0, greeting({"other", "fake"})) +
          step(Step::kCounted, 0, text("refused")) + frame(5, "") + user(kSend),
      u8(kPeerDials) + message("meta", entry(3, true) + entry(0, true), "abc", 1) + user(kReceive) +
          user(kSend, kOnLane) + frame(4, u64(1) + u64(40) + u64(8) + std::string(24, '\0')) +
          frame(11, u32(20)) + frame(9, ""),
      dial + step(Step::kBytes, 0, u32(16) + u16(1)) + step(Step::kBytes, 0, std::string(18, '\0')) + bulk +
          frame(3, u64(0) + text("why")) + user(kDiscard) + user(kReceive) + user(kClose),
      dial + open_channel(kBasic) + bulk + start(0, kBasic) + user(kReceive) + segments(1, 0, "abcde") +
          bulk + user(kDiscard) + start(1, kBasic),
      dial + open_channel(kBasic) + user(kSend, kBulk) + answer(0, 1) + answer(0, 2) +
          step(Step::kThrottle, 1, u32(100)) + user(kSend, kBulk | kExpires) + answer(1, 1) +
          user(kAwaitExpiry) + step(Step::kThrottle, 1, u32(1 << 20)) + answer(1, 2),
      dial + open_channel(kCma) + bulk + offer + start(0, kCma) + user(kReceive),
      dial + give_up(kBasic) + open_channel(kCma) + user(kSend, kBulk) + user(kSend, kBulk | kExpires) +
          user(kAwaitExpiry) + frame(8, u8(3) + u64(0), kCma) + frame(8, u8(4) + u64(1) + text("no"), kCma),
  };
}

std::vector<std::string> striped_seeds() {
  enum Word : std::uint8_t {
    kGo = 1,
    kComplete,
    kRevoked,
    kDone,
    kSettings,
    kOpenStripe,
    kCloseStripes,
    kNoStripe = 9
  };
  const auto say = [](Word word, std::uint64_t subject = 0, std::uint64_t count = 0) {
    return frame(8, u64(word) + u64(subject) + u64(count), kStriped);
  };
  const auto segment = [](std::uint8_t line, std::uint64_t id, std::uint64_t index, const std::string& data) {
    return step(Step::kBytes, line, u64(id) + u64(index) + data);
  };
  const auto incoming = [](std::uint64_t id, std::uint64_t size) {
    return message("", entry(size - 2, false) + entry(2, false)) + start(id, kStriped) + user(kReceive);
  };
  const std::string invite = frame(7, std::string(16, 't') + text(""), kStriped);
  const std::string open =
      u8(0) + give_up(kBasic) + give_up(kCma) + open_channel(kStriped) + say(kSettings, 1'000'000, 3);
  return {
      open + incoming(0, 5) + invite + invite + segment(3, 0, UINT64_MAX, "") + segment(2, 0, 0, "abcde") +
          say(kComplete, 0, 1) + incoming(1, 5) + say(kComplete, 1, 1) + segment(3, 1, 0, "abcde"),
      open + incoming(0, kThreeSegments) + invite + say(kNoStripe) + segment(2, 0, 2, "abc") +
          segment(1, 0, 0, "abc") + say(kRevoked, 0, 2) + incoming(1, 4) + segment(2, 1, 0, "abcd") +
          say(kComplete, 1, 1),
      open + user(kSend, kBulk | kFourBuffers) + say(kGo) + invite + say(kDone) + user(kSend, kBulk) +
          say(kDone, 1) + step(Step::kThrottle, 1, u32(100)) + step(Step::kThrottle, 2, u32(8)) +
          user(kSend, kBulk | kExpires) + say(kGo, 2) + user(kAwaitExpiry) +
          step(Step::kThrottle, 1, u32(1 << 20)) + step(Step::kThrottle, 2, u32(1 << 20)) + say(kDone, 2),
      u8(kPeerDials) + frame(5, "", kStriped) + say(kSettings, 1'000'000, 2) + say(kOpenStripe) +
          say(kCloseStripes),
  };
}

std::vector<std::string> plugin_seeds() {
  const std::string dial = u8(0);
  const std::uint64_t inner = std::uint64_t{1} << 62U;
  const std::string gpus = u16(1) + u16(1);
  const std::string between_gpus = message("", entry(5, false, 1, 1));
  // What the plugins' channels have in common. `role` is the peer's: both ways, sending or receiving.
  const auto own = [](Slot slot, const std::string& body) { return frame(8, u8(1) + body, slot); };
  const auto link = [](Slot slot, const std::string& pair, std::uint8_t role, const std::string& address) {
    return frame(8, u8(2) + pair + u8(role) + address, slot) +
           frame(8, u8(6) + pair + u8(role) + u8(0), slot);
  };
  const auto go = [](Slot slot) { return frame(8, u8(3) + u64(0), slot); };
  const auto landed = [](Slot slot) { return frame(8, u8(4) + u64(0) + u8(0), slot); };
  const auto stands = [](Slot slot) { return frame(8, u8(5) + u64(0) + u8(0), slot); };

  const std::string ipc = dial + give_up(kStaged) + open_channel(kIpc);
  const std::string loan = std::string(16, 'o') + u64(1);
  const std::string allocation = loan + u64(4096) + u64(8) + std::string(64, '\0');
  const auto offer = [&](std::uint64_t slot_bytes) {
    return own(kIpc, u8(2) + u64(0) + u64(0) + u64(slot_bytes) + u64(1) + allocation + u64(0) + u64(4099));
  };
  const std::string nccl = give_up(kStaged) + give_up(kIpc) + open_channel(kNccl);
  const std::string joined = link(kNccl, gpus, 0, std::string(128, '\0'));
  const std::string ucx = dial + give_up(kBasic) + give_up(kCma) + give_up(kStriped) + open_channel(kUcx);
  std::vector<std::string> seeds{
      ipc + link(kIpc, gpus, 1, allocation) + between_gpus + offer(SIZE_MAX) + own(kIpc, u8(4) + loan) +
          start(0, kIpc) + user(kReceive) + stands(kIpc),
      ipc + link(kIpc, gpus, 1, allocation) + between_gpus + start(0, kIpc) + user(kReceive) +
          offer(1 << 20) + stands(kIpc),
      ipc + user(kSend, kFromGpu) + link(kIpc, gpus, 2, "") + go(kIpc) + landed(kIpc),
      ipc + user(kSend, kFromGpu | kLongLived) + link(kIpc, gpus, 2, "") + go(kIpc) + landed(kIpc) +
          user(kSend),
      ipc + user(kSend, kUnexportable | kLongLived) + link(kIpc, u16(257) + u16(257), 2, "") + go(kIpc) +
          own(kIpc, u8(3) + u64(0) + u64(0)) + landed(kIpc),
      dial + nccl + joined + between_gpus + start(0, kNccl) + user(kReceive) + own(kNccl, u8(4) + u64(0)) +
          stands(kNccl),
      u8(kPeerDials) + nccl + user(kSend, kFromGpu) + joined + go(kNccl) + own(kNccl, u8(5) + u64(0)) +
          landed(kNccl),
      ucx + message("", entry(3, false) + entry(2, false)) + start(0, kUcx) + user(kReceive) + stands(kUcx) +
          link(kUcx, gpus, 0, u64(1) + u8(0)) + between_gpus + start(1, kUcx) + user(kReceive) +
          frame(8, u8(5) + u64(1) + u8(1) + text("late"), kUcx) +
          frame(8, u8(6) + u16(1) + u16(0) + u8(0) + u8(1) + text("no"), kUcx),
      ucx + user(kSend, kBulk) + own(kUcx, u64(0) + u64(1)) + landed(kUcx) + user(kSend, kBulk | kExpires) +
          own(kUcx, u64(1) + u64(0)) + user(kAwaitExpiry),
  };
  // Those need a build that has all four plugins.
  if (std::array{FUZZ_PLUGINS}.size() < 4) seeds.clear();
  const std::vector<std::string> staged{
      dial + open_channel(kBasic) + open_channel(kStaged) + link(kStaged, gpus, 1, "") + between_gpus +
          start(0, kStaged) + user(kReceive) +
          frame(10, u64(inner) + u64(kBasic) + u64(0) + u64(0), kStaged) + segments(1, inner, "abcde") +
          stands(kStaged),
      dial + open_channel(kBasic) + open_channel(kStaged) + link(kStaged, u16(0) + u16(1), 1, "") +
          message("", entry(5, false, 1)) + start(0, kStaged) + user(kReceive) +
          frame(10, u64(inner) + u64(kBasic) + u64(0) + u64(0), kStaged) + segments(1, inner, "abcde") +
          frame(8, u8(5) + u64(0) + u8(0), kStaged),
      dial + open_channel(kBasic) + open_channel(kStaged) + user(kSend, kFromGpu) +
          link(kStaged, gpus, 2, "") + go(kStaged) + answer(inner, 1) + answer(inner, 2) + landed(kStaged),
  };
  seeds.insert(seeds.end(), staged.begin(), staged.end());
  return seeds;
}

const Registration kPipe("pipe", {pipe_seeds, run_pipe, 1000});
const Registration kStripes("striped", {striped_seeds, run_pipe, 400});
const Registration kPlugins("plugins", {plugin_seeds, run_pipe, 500});

}  // namespace
}  // namespace tensorway::fuzz
