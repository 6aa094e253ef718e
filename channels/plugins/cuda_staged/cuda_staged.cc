#include "common/chunks.h"
#include "common/rendezvous_channel.h"
#include "common/slot_queue.h"
#include "tensorway/backend/plugin.h"

namespace tensorway::channels {
namespace {

constexpr std::size_t kSlotBytes = std::size_t{4} << 20;

/// The pinned memory of one direction. Owned by the progress lock.
struct Staging {
  [[nodiscard]] std::byte* slot(std::size_t index) const {
    return memory.bytes().data() + index * kSlotBytes;
  }

  /// Empty until a link has a GPU at this end. Without one, the slots only limit the chunks under way.
  Buffer memory;
  SlotQueue slots;
};

struct StagedTransfer : RendezvousTransfer<DeviceLink> {
  /// A medium transfer is cut finer, so that its three stages overlap too.
  void cut() {
    chunks = cut_into_chunks(ranges(), std::clamp(total_size(ranges()) / 8, kSlotBytes / 16, kSlotBytes));
  }

  std::vector<Chunk> chunks;
  /// Of a send: the inner transfers so far.
  std::vector<TransferId> sent;
  /// Of a receive, by chunk: those announced, those that wait for a slot, and those that are being received.
  std::vector<bool> announced;
  std::map<std::size_t, InnerTransfer> waiting;
  std::map<std::size_t, InnerTransfer> fetching;
  std::size_t chunks_landed = 0;
};

/// Goes with each inner transfer.
struct ChunkName {
  TransferId id;
  std::uint64_t index;
};

/// Copies chunks into pinned memory, has the pipe's best CPU channel carry them, and copies them out again.
/// An end whose memory is the CPU's skips its copy, and needs no CUDA.
///
/// Slots are taken only after "go", so a transfer that nobody receives holds none.
class StagedChannel final : public RendezvousChannel<StagedTransfer> {
 public:
  explicit StagedChannel(ChannelHost& host) : RendezvousChannel(host, /*one_way=*/true) {}

  void abort(const Error& reason) override {
    RendezvousChannel::abort(reason);
    unpin_if_unused(outgoing_);
    unpin_if_unused(incoming_);
  }

 private:
  /// Proves that the device works, and pins the slots.
  void create(DeviceLink& link) override {
    if (link.own.is_cpu()) return send_address(link, {});
    Staging& staging = link.role == Role::kSends ? outgoing_ : incoming_;
    const auto pinned = std::make_shared<Buffer>();
    const auto pin = [this, device = link.own, pinned, needed = staging.memory.size == 0] {
      driver().with_device(device, [] {});
      if (needed) *pinned = driver().allocate_pinned(device, SlotQueue::kSlots * kSlotBytes);
    };
    set_up(link, pin, [this, &link, &staging, pinned] {
      if (staging.memory.size == 0) staging.memory = std::move(*pinned);
      send_address(link, {});
    });
  }

  void release(Staging& staging, std::size_t slot) {
    staging.slots.release(slot);
    unpin_if_unused(staging);
  }

  /// Does not leave that to the destructor, which waits for as long as anybody has the pipe.
  void unpin_if_unused(Staging& staging) {
    if (aborted_ && staging.slots.idle()) engine_.dispose(std::move(staging.memory.owner));
  }

  /// What the inner channel carries: a CPU's own pieces, the slot cut likewise if the peer has those, or
  /// else the slot as a whole.
  static std::vector<Range> inner_ranges(const StagedTransfer& transfer, std::size_t index,
                                         const Staging& staging, std::size_t slot) {
    const DeviceLink& link = *transfer.link;
    std::vector<Range> ranges;
    std::size_t offset = 0;
    for (const auto& [data, size] : transfer.chunks[index]) {
      ranges.push_back(
          {link.own.is_cpu() ? static_cast<std::byte*>(data) : staging.slot(slot) + offset, size});
      offset += size;
    }
    if (!link.own.is_cpu() && !link.peer.is_cpu()) return {{staging.slot(slot), offset}};
    return ranges;
  }

  /// Copies a chunk between this end's GPU and a slot, if there is a GPU and the transfer is live. Runs
  /// `then` in any case.
  void stage(StagedTransfer& transfer, std::size_t index, const Staging& staging, std::size_t slot,
             Task then) {
    if (transfer.link->own.is_cpu() || !transfer.live()) return then();
    const auto enqueue = [this, device = transfer.link->own,
                          copies =
                              copies_between(transfer.chunks[index], staging.slot(slot), transfer.sending)] {
      return start_copies(driver(), device, copies);
    };
    engine_.watch(start_then_watch(enqueue), begin_copy(transfer, std::move(then)));
  }

  void on_ended(StagedTransfer& transfer) override {
    if (aborted_) return;
    if (transfer.failure())
      std::ranges::for_each(transfer.sent, [this](TransferId id) { host_.revoke_inner(id); });
    for (const auto& entry : transfer.waiting) host_.discard_inner(entry.second);
    for (const auto& entry : transfer.fetching) transfer.needs_peer |= !host_.stop_inner(entry.second);
  }

  // The sender.

  void on_go(StagedTransfer& transfer) override {
    transfer.cut();
    send_from(transfer, 0);
  }

  void send_from(StagedTransfer& transfer, std::size_t index) {
    outgoing_.slots.request(transfer.shared_from_this(), [this, &transfer, index](std::size_t slot) {
      stage(transfer, index, outgoing_, slot,
            [this, &transfer, index, slot] { forward(transfer, index, slot); });
      if (index + 1 < transfer.chunks.size()) send_from(transfer, index + 1);
    });
  }

  void forward(StagedTransfer& transfer, std::size_t index, std::size_t slot) {
    if (!transfer.live()) return release(outgoing_, slot);
    const auto ranges = std::make_shared<std::vector<Range>>(inner_ranges(transfer, index, outgoing_, slot));
    Completion sent = begin_copy(transfer, [this, slot, ranges] { release(outgoing_, slot); });
    transfer.sent.push_back(
        host_.send_inner(bytes_of(ChunkName{transfer.id(), index}), *ranges, std::move(sent)));
  }

  // The receiver.

  void on_recv(StagedTransfer& transfer) override {
    transfer.cut();
    transfer.announced.resize(transfer.chunks.size());
    say_go(transfer);
  }

  void on_inner(InnerTransfer inner, Bytes note) override {
    const auto name = WireReader(note).get<ChunkName>();
    const std::shared_ptr<StagedTransfer> transfer = receives_.find(name.id);
    if (!transfer || !transfer->live()) return host_.discard_inner(inner);
    if (name.index >= transfer->announced.size() || transfer->announced[name.index])
      throw InvalidMessage("it sends a chunk that was not asked for");
    transfer->announced[name.index] = true;
    transfer->waiting.emplace(name.index, inner);
    incoming_.slots.request(transfer,
                            [this, transfer, name](std::size_t slot) { fetch(*transfer, name.index, slot); });
  }

  void fetch(StagedTransfer& transfer, std::size_t index, std::size_t slot) {
    const InnerTransfer inner = transfer.fetching.insert(transfer.waiting.extract(index)).position->second;
    const auto ranges = std::make_shared<std::vector<Range>>(inner_ranges(transfer, index, incoming_, slot));
    const auto landed = [this, &transfer, slot] {
      release(incoming_, slot);
      if (++transfer.chunks_landed == transfer.chunks.size()) succeed(transfer);
    };
    host_.recv_inner(inner, *ranges, begin_copy(transfer, [this, &transfer, index, slot, ranges, landed] {
                       transfer.fetching.erase(index);
                       stage(transfer, index, incoming_, slot, landed);
                     }));
  }

  Staging outgoing_;
  Staging incoming_;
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
