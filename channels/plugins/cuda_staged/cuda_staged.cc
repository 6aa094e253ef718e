#include <deque>

#include "common/chunks.h"
#include "common/device_channel.h"
#include "tensorway/backend/plugin.h"

namespace tensorway::channels {
namespace {

constexpr std::size_t kSlotBytes = std::size_t{4} << 20;
/// Per direction: enough for the copy out of a device, the inner channel and the copy in to overlap.
constexpr std::size_t kSlots = 4;

/// The pinned memory of one direction. Owned by the progress lock.
struct Slots {
  [[nodiscard]] std::byte* take() {
    std::byte* slot = free.back();
    free.pop_back();
    return slot;
  }

  /// Empty until a probe has a GPU at this end.
  Buffer memory;
  std::vector<std::byte*> free;
  /// Also counts those that need no slot. Never more than `kSlots`.
  std::size_t chunks_under_way = 0;
};

struct Staged : DeviceTransfer {
  /// A medium transfer is cut finer, so that its three stages overlap too.
  void cut() {
    chunks = cut_into_chunks(ranges, std::clamp(total_size(ranges) / 8, kSlotBytes / 16, kSlotBytes));
  }

  std::vector<Chunk> chunks;
};

struct Send : Staged {
  std::size_t started = 0;
  std::vector<TransferId> inner;
};

struct Recv : Staged {
  std::vector<bool> announced;
  std::size_t landed = 0;
  /// By chunk: those that the inner channel is receiving.
  std::map<std::size_t, InnerTransfer> fetching;
};

struct Note {
  TransferId id;
  std::uint64_t chunk;
};

/// One chunk on its way through host memory.
template <typename Transfer>
struct Leg {
  [[nodiscard]] const Chunk& chunk() const { return transfer->chunks[index]; }
  [[nodiscard]] Device device() const { return chunk().front().device; }

  /// What the inner channel carries: the user's own pieces if one end is a CPU, else the slot as a whole.
  Ranges host_ranges() {
    const Range& first = chunk().front();
    if (!first.device.is_cpu() && !first.peer_device.is_cpu()) return host = {{slot, total_size(chunk())}};
    std::size_t offset = 0;
    for (const Range& piece : chunk()) {
      host.push_back({first.device.is_cpu() ? piece.data : slot + offset, piece.size});
      offset += piece.size;
    }
    return host;
  }

  std::shared_ptr<Transfer> transfer;
  std::size_t index = 0;
  InnerTransfer inner{};
  /// Null if this end's memory is the CPU's.
  std::byte* slot = nullptr;
  std::vector<Range> host{};
};

/// Copies chunks into pinned memory, has the pipe's best CPU channel carry them, and copies them out again.
/// An end whose memory is the CPU's skips its copy, and needs no CUDA.
///
/// Slots are taken only after "go", so a transfer that nobody receives holds none. Transfers take turns.
class StagedChannel final : public DeviceChannel<Send, Recv> {
 public:
  explicit StagedChannel(ChannelHost& host) : DeviceChannel(host) {}

  bool probe(Device source, Device target) override {
    prepare(outgoing_, source, [this, source, target](const Failure& failure) {
      if (failure) return host_.probed(source, target, failure);
      tell(own_message().put(source).put(target));
    });
    return true;
  }

 private:
  void on_message(WireReader& probe) override {
    const auto source = probe.get<Device>();
    const auto target = probe.get<Device>();
    prepare(incoming_, target,
            [this, source, target](const Failure& failure) { answer_probe(source, target, failure); });
  }

  /// Proves that the device works, and pins the slots: that takes too long for a step.
  void prepare(Slots& slots, Device device, Completion done) {
    auto pinned = std::make_shared<Buffer>();
    run_blocking(
        engine_,
        [this, device, pinned, size = slots.memory.size == 0 ? kSlots * kSlotBytes : 0] {
          if (device.is_cpu()) return;
          driver().with_device(device, [] {});
          if (size > 0) *pinned = driver().allocate_pinned(device, size);
        },
        [this, self = keep(), &slots, pinned, done = std::move(done)](const Failure& failure) {
          if (aborted()) return;
          if (slots.memory.size == 0) {
            slots.memory = std::move(*pinned);
            for (std::size_t offset = 0; offset < slots.memory.size; offset += kSlotBytes)
              slots.free.push_back(slots.memory.bytes().data() + offset);
          }
          done(failure);
        });
  }

  void release(Slots& slots, std::byte* slot) {
    if (slot != nullptr) slots.free.push_back(slot);
    --slots.chunks_under_way;
    unpin_if_over(slots);
  }

  /// The channel itself lasts for as long as anybody has the pipe.
  void unpin_if_over(Slots& slots) {
    if (aborted() && slots.chunks_under_way == 0) engine_.dispose(std::move(slots.memory.owner));
  }

  void on_abort(const Error& /*reason*/) override {
    unpin_if_over(outgoing_);
    unpin_if_over(incoming_);
  }

  void on_go(const std::shared_ptr<Send>& transfer) override {
    if (!transfer->chunks.empty()) throw InvalidMessage("it asks for a transfer twice");
    transfer->cut();
    turns_.push_back(transfer);
    start_sending();
  }

  void start_sending() {
    while (outgoing_.chunks_under_way < kSlots && !turns_.empty()) {
      const std::shared_ptr<Send> transfer = std::move(turns_.front());
      turns_.pop_front();
      if (!transfer->live() || aborted()) continue;
      const auto leg = std::make_shared<Leg<Send>>(Leg<Send>{transfer, transfer->started++});
      if (transfer->started < transfer->chunks.size()) turns_.push_back(transfer);
      ++outgoing_.chunks_under_way;
      ++transfer->busy;
      leg->device().is_cpu() ? forward(leg) : copy_out(leg);
    }
  }

  void copy_out(const std::shared_ptr<Leg<Send>>& leg) {
    leg->slot = outgoing_.take();
    engine_.watch(start_then_watch([this, leg] {
                    return start_copies(driver(), leg->device(),
                                        copies_between(leg->chunk(), leg->slot, Way::kGather));
                  }),
                  [this, self = keep(), leg](const Failure& failure) {
                    failure || !leg->transfer->live() ? sent(leg, failure) : forward(leg);
                  });
  }

  void forward(const std::shared_ptr<Leg<Send>>& leg) {
    const TransferId inner =
        host_.send_inner(bytes_of(Note{leg->transfer->id, leg->index}), leg->host_ranges(),
                         [this, self = keep(), leg](const Failure& failure) { sent(leg, failure); });
    leg->transfer->inner.push_back(inner);
  }

  void sent(const std::shared_ptr<Leg<Send>>& leg, const Failure& failure) {
    engine_.dispose(leg);
    release(outgoing_, leg->slot);
    if (failure) end(leg->transfer, failure);
    job_done(leg->transfer);
    start_sending();
  }

  void on_send_ended(const std::shared_ptr<Send>& transfer) override {
    for (const TransferId inner : std::exchange(transfer->inner, {})) {
      if (transfer->failure && !aborted()) host_.revoke_inner(inner);
    }
  }

  void on_recv(const std::shared_ptr<Recv>& transfer) override {
    transfer->cut();
    transfer->announced.resize(transfer->chunks.size());
  }

  void on_inner(InnerTransfer inner, Bytes message) override {
    const auto note = WireReader(message).get<Note>();
    const std::shared_ptr<Recv> transfer = find_receive(note.id);
    if (!transfer || !transfer->live()) return host_.discard_inner(inner);
    if (note.chunk >= transfer->announced.size() || transfer->announced[note.chunk])
      throw InvalidMessage("it sends a chunk that was not asked for");
    if (!transfer->ranges[0].device.is_cpu() && incoming_.memory.size == 0)
      throw InvalidMessage("it sends to a GPU without a probe");
    transfer->announced[note.chunk] = true;
    arrivals_.push_back(std::make_shared<Leg<Recv>>(Leg<Recv>{transfer, note.chunk, inner}));
    start_receiving();
  }

  void start_receiving() {
    while (incoming_.chunks_under_way < kSlots && !arrivals_.empty() && !aborted()) {
      const std::shared_ptr<Leg<Recv>> leg = std::move(arrivals_.front());
      arrivals_.pop_front();
      if (!leg->transfer->live()) {
        host_.discard_inner(leg->inner);
        continue;
      }
      ++incoming_.chunks_under_way;
      ++leg->transfer->busy;
      fetch(leg);
    }
  }

  void fetch(const std::shared_ptr<Leg<Recv>>& leg) {
    if (!leg->device().is_cpu()) leg->slot = incoming_.take();
    leg->transfer->fetching.emplace(leg->index, leg->inner);
    host_.recv_inner(leg->inner, leg->host_ranges(), [this, self = keep(), leg](const Failure& failure) {
      leg->transfer->fetching.erase(leg->index);
      failure || leg->device().is_cpu() || !leg->transfer->live() ? received(leg, failure) : copy_in(leg);
    });
  }

  bool on_recv_stopped(const std::shared_ptr<Recv>& transfer) override {
    bool all = true;
    while (!transfer->fetching.empty() && !aborted())
      all &= host_.stop_inner(transfer->fetching.extract(transfer->fetching.begin()).mapped());
    return all;
  }

  void copy_in(const std::shared_ptr<Leg<Recv>>& leg) {
    engine_.watch(start_then_watch([this, leg] {
                    return start_copies(driver(), leg->device(),
                                        copies_between(leg->chunk(), leg->slot, Way::kScatter));
                  }),
                  [this, self = keep(), leg](const Failure& failure) { received(leg, failure); });
  }

  void received(const std::shared_ptr<Leg<Recv>>& leg, const Failure& failure) {
    engine_.dispose(leg);
    release(incoming_, leg->slot);
    Recv& transfer = *leg->transfer;
    if (failure || ++transfer.landed == transfer.chunks.size()) answer(transfer, failure);
    job_done(leg->transfer);
    start_receiving();
  }

  std::deque<std::shared_ptr<Send>> turns_;
  std::deque<std::shared_ptr<Leg<Recv>>> arrivals_;
  Slots outgoing_;
  Slots incoming_;
};

class CudaStaged final : public ChannelFactory {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda_staged"; }
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }
  [[nodiscard]] Failure diagnose(const Config& /*config*/) const override { return std::nullopt; }
  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    return std::make_shared<StagedChannel>(host);
  }
};

}  // namespace
}  // namespace tensorway::channels

const tensorway::Plugin* tensorway_plugin() {
  static const tensorway::Plugin plugin{.add_to = [](tensorway::Registry& registry) {
    registry.add(std::make_shared<tensorway::channels::CudaStaged>());
  }};
  return &plugin;
}
