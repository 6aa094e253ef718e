#include "common/rendezvous_channel.h"
#include "common/slot_queue.h"
#include "offer.h"
#include "tensorway/backend/plugin.h"
#include "tensorway/backend/registered_memory.h"

namespace tensorway::channels {
namespace {

using cuda::Offer;

/// In place of the size of a slot: the transfer is read where it lies.
constexpr std::size_t kInPlace = SIZE_MAX;

/// Memory on one of the sender's devices that the receiver keeps mapped for as long as the pipe lasts. Owned
/// by the progress lock once it is allocated, and may be dropped anywhere.
struct Outbox {
  /// Blocks.
  void allocate(DeviceDriver& driver, Device device, std::size_t size) {
    size = std::max<std::size_t>(size / cuda::kExportUnit, 1) * cuda::kExportUnit;
    const Buffer memory = driver.allocate(device, size, driver.copy_stream(device));
    const std::optional<cuda::Exported> found =
        lease.emplace(memory.owner).export_around(driver, device, memory.data);
    if (!found) throw InvalidArgument("the CUDA driver does not export memory on " + to_string(device));
    exported = *found;
    start = memory.bytes().data();
    slot_bytes = size / SlotQueue::kSlots;
  }

  std::optional<cuda::Lease> lease;
  cuda::Exported exported{};
  std::byte* start = nullptr;
  std::size_t slot_bytes = 0;
  SlotQueue slots;
};

struct IpcTransfer : RendezvousTransfer<DeviceLink> {
  std::vector<Chunk> chunks;

  /// Of a send that is read in place: for each range, the lease that has it.
  std::vector<std::shared_ptr<cuda::Lease>> leases;
  /// Of any other send: its outbox, and by chunk the slots that the receiver has yet to read.
  std::shared_ptr<Outbox> outbox;
  std::map<std::size_t, std::size_t> slots;

  /// Of a receive: the offers that came before `recv`, and by chunk whether its copy has begun.
  std::vector<std::shared_ptr<Offer>> early_offers;
  std::vector<bool> begun;
  std::size_t chunks_landed = 0;
};

/// Same-host channel: the receiver's device copies out of memory that the sender has lent it.
///
/// The sender never lends memory that its owner could free meanwhile. As a rule it copies each chunk into a
/// slot of its outbox, after "go", and offers that; the receiver says "taken" to free the slot. Memory that
/// is declared long-lived is offered itself, and recalled when the declaration is withdrawn.
class IpcChannel final : public RendezvousChannel<IpcTransfer> {
 public:
  explicit IpcChannel(ChannelHost& host) : RendezvousChannel(host, /*one_way=*/true) {}

  void abort(const Error& reason) override {
    RendezvousChannel::abort(reason);
    outboxes_.clear();
    leases_.clear();
    imports_.clear();
  }

 private:
  enum class Word : std::uint8_t { kOffer = 2, kTaken = 3, kRecall = 4 };

  struct Leased {
    std::shared_ptr<cuda::Lease> lease;
    std::shared_ptr<std::function<void()>> on_unregister;
  };

  /// The sender's address is its outbox.
  void create(DeviceLink& link) override {
    if (link.role == Role::kReceives) return send_address(link, {});
    if (outboxes_.contains(link.own)) return send_address(link, bytes_of(outboxes_[link.own]->exported));
    const auto outbox = std::make_shared<Outbox>();
    const auto allocate = [this, outbox, device = link.own, size = host_.config().cuda_ipc_outbox] {
      outbox->allocate(driver(), device, size);
    };
    set_up(link, allocate, [this, &link, outbox] {
      outboxes_.try_emplace(link.own, outbox);
      create(link);
    });
  }

  /// Whether two devices can share memory depends on the hardware, the driver, containers and what each
  /// process is allowed to see. So the receiver simply tries.
  void connect(DeviceLink& link, WireReader address) override {
    if (link.role == Role::kSends) return report_link(link, std::nullopt);
    const auto outbox = address.get<cuda::Exported>();
    const auto open = [this, device = link.own, outbox, imported = import_of(outbox)] {
      imported->open(driver(), device, outbox);
    };
    set_up(link, open, [this, &link] { report_link(link, std::nullopt); });
  }

  void on_message(WireReader& message) override {
    const auto word = message.get<Word>();
    if (word == Word::kRecall) return static_cast<void>(imports_.erase(message.get<cuda::LeaseId>()));
    const auto id = message.get<TransferId>();
    if (word == Word::kTaken) return on_taken(*sends_.at(id), message.get<std::size_t>());
    if (word != Word::kOffer) throw InvalidMessage("it speaks another protocol");
    on_offer(*receives_.find_or_add(id), std::make_shared<Offer>(Offer::read(message)));
  }

  void copy(IpcTransfer& transfer, std::vector<DeviceCopy> copies, Task then) {
    const auto enqueue = [this, device = transfer.link->own, copies = std::move(copies)] {
      return start_copies(driver(), device, copies);
    };
    engine_.watch(start_then_watch(enqueue), begin_copy(transfer, std::move(then)));
  }

  void on_ended(IpcTransfer& transfer) override {
    transfer.leases.clear();
    // Or a transfer that is never received would keep the sender's memory mapped.
    transfer.early_offers.clear();
    // If the receiver is still reading these, the send has failed, so what it reads is never delivered.
    for (const auto& entry : std::exchange(transfer.slots, {})) transfer.outbox->slots.release(entry.second);
  }

  // The sender.

  void on_send(IpcTransfer& transfer) override {
    for (const Range& range : transfer.ranges()) {
      if (!transfer.leases.emplace_back(lease_for(range))) return use_outbox(transfer);
    }
    const auto offers = std::make_shared<std::vector<Offer>>();
    run_step(
        engine_,
        [this, offers, ranges = transfer.ranges(), leases = transfer.leases] {
          *offers = export_all(ranges, leases);
        },
        begin_copy(transfer, [this, &transfer, offers] {
          if (transfer.live()) offer_in_place(transfer, *offers);
        }));
  }

  /// Null unless the range is long-lived.
  std::shared_ptr<cuda::Lease> lease_for(const Range& range) {
    const std::shared_ptr<RegisteredMemory> memory = RegisteredMemory::find(range.data, range.size);
    if (!memory) return nullptr;
    if (const auto found = leases_.find(memory.get()); found != leases_.end()) return found->second.lease;
    engine_.dispose(memory);
    Leased leased;
    if (attempt(ErrorKind::kInvalidArgument, [&] { leased.lease = std::make_shared<cuda::Lease>(memory); }))
      return nullptr;
    leased.on_unregister = std::make_shared<std::function<void()>>(
        [this, weak = std::weak_ptr(keep_alive()), engine = engine_.shared_from_this(), key = memory.get()] {
          const std::shared_ptr<void> self = weak.lock();
          const Engine::Lock lock(*engine);
          if (self) recall(key);
        });
    if (!memory->on_unregister(leased.on_unregister)) return nullptr;
    return leases_.emplace(memory.get(), std::move(leased)).first->second.lease;
  }

  /// Transfers that have been offered keep the lease, at both ends, until they are over.
  void recall(const RegisteredMemory* memory) {
    const auto node = leases_.extract(memory);
    if (node.empty()) return;
    tell(own_message().put(Word::kRecall).put(node.mapped().lease->id()));
    node.mapped().lease->recalled = true;
  }

  /// Without the lock. Empty if a range cannot be exported.
  std::vector<Offer> export_all(Ranges ranges, std::span<const std::shared_ptr<cuda::Lease>> leases) const {
    std::vector<Offer> offers;
    auto lease = leases.begin();
    for (const Chunk& chunk : cut_into_chunks(ranges, kInPlace)) {
      Offer& offer = offers.emplace_back(Offer{offers.size(), kInPlace});
      for (const auto& [data, size] : chunk) {
        const auto allocation = (*lease++)->export_around(driver(), ranges[0].device, data);
        if (!allocation || !allocation->holds(cuda::address_of(data), size)) return {};
        offer.add(*allocation, data);
      }
    }
    return offers;
  }

  void offer_in_place(IpcTransfer& transfer, const std::vector<Offer>& offers) {
    if (offers.empty()) {
      host_.note_staged(total_size(transfer.ranges()),
                        "exposed memory cannot be exported, as with expandable segments, cudaMallocAsync or "
                        "an allocation that is no multiple of 2 MiB");
    }
    // An offer that followed its lease's recall would stay mapped for good.
    if (offers.empty() || std::ranges::any_of(transfer.leases, &cuda::Lease::recalled))
      return use_outbox(transfer);
    for (const Offer& offer : offers) send_offer(transfer, offer);
  }

  void send_offer(const IpcTransfer& transfer, const Offer& offer) {
    tell(offer.write(own_message().put(Word::kOffer).put(transfer.id())));
  }

  void use_outbox(IpcTransfer& transfer) {
    transfer.leases.clear();
    transfer.outbox = outboxes_.at(transfer.link->own);
    transfer.chunks = cut_into_chunks(transfer.ranges(), transfer.outbox->slot_bytes);
    if (transfer.asked) send_from(transfer, 0);
  }

  void on_go(IpcTransfer& transfer) override {
    if (transfer.outbox) send_from(transfer, 0);
  }

  void send_from(IpcTransfer& transfer, std::size_t index) {
    Outbox& outbox = *transfer.outbox;
    outbox.slots.request(transfer.shared_from_this(), [this, &transfer, &outbox, index](std::size_t slot) {
      const std::vector<DeviceCopy> copies =
          copies_between(transfer.chunks[index], outbox.start + slot * outbox.slot_bytes, /*gather=*/true);
      Offer offer{index, outbox.slot_bytes};
      for (const DeviceCopy& piece : copies) offer.add(outbox.exported, piece.target);
      copy(transfer, copies, [this, &transfer, &outbox, slot, offer] {
        if (!transfer.live()) return outbox.slots.release(slot);
        transfer.slots.emplace(offer.chunk, slot);
        send_offer(transfer, offer);
      });
      if (index + 1 < transfer.chunks.size()) send_from(transfer, index + 1);
    });
  }

  static void on_taken(IpcTransfer& transfer, std::size_t index) {
    if (!transfer.live()) return;
    const auto taken = transfer.slots.extract(index);
    if (taken.empty()) throw InvalidMessage("it returns a slot that it was not lent");
    transfer.outbox->slots.release(taken.mapped());
  }

  // The receiver.

  const std::shared_ptr<cuda::Import>& import_of(const cuda::Exported& allocation) {
    std::shared_ptr<cuda::Import>& known = imports_[allocation.lease];
    if (!known) known = std::make_shared<cuda::Import>();
    return known;
  }

  void on_offer(IpcTransfer& transfer, const std::shared_ptr<Offer>& offer) {
    if (offer->chunk_bytes < cuda::kExportUnit / SlotQueue::kSlots)
      throw InvalidMessage("its outbox is too small");
    if (!transfer.live()) return;
    for (const cuda::Exported& allocation : offer->allocations)
      offer->imports.push_back(import_of(allocation));
    transfer.link != nullptr ? pull(transfer, offer) : transfer.early_offers.push_back(offer);
  }

  void on_recv(IpcTransfer& transfer) override {
    say_go(transfer);
    for (const std::shared_ptr<Offer>& offer : std::exchange(transfer.early_offers, {}))
      pull(transfer, offer);
  }

  void pull(IpcTransfer& transfer, const std::shared_ptr<Offer>& offer) {
    if (!transfer.live()) return;
    if (transfer.chunks.empty()) transfer.chunks = cut_into_chunks(transfer.ranges(), offer->chunk_bytes);
    transfer.begun.resize(transfer.chunks.size());
    const Device device = transfer.link->own;
    const Failure failure = attempt(ErrorKind::kInvalidMessage, [&] {
      if (offer->chunk >= transfer.chunks.size() || transfer.begun[offer->chunk])
        throw InvalidMessage("the sender's offer does not match its descriptor");
      // Mapping takes too long for a step, so another thread does it, and then this starts again.
      if (!offer->mapped(device)) {
        return run_blocking(
            engine_, [this, offer, device] { offer->map(driver(), device); },
            begin_copy(transfer, [this, &transfer, offer] { pull(transfer, offer); }));
      }
      transfer.begun[offer->chunk] = true;
      copy(transfer, offer->copies_into(transfer.chunks[offer->chunk], device), [this, &transfer, offer] {
        if (++transfer.chunks_landed == transfer.chunks.size()) return succeed(transfer);
        if (offer->chunk_bytes != kInPlace && transfer.live())
          tell(own_message().put(Word::kTaken).put(transfer.id()).put(offer->chunk));
      });
    });
    if (failure) fail(transfer, *failure);
  }

  std::map<Device, std::shared_ptr<Outbox>> outboxes_;
  std::map<const RegisteredMemory*, Leased> leases_;
  /// Until the recall.
  std::map<cuda::LeaseId, std::shared_ptr<cuda::Import>> imports_;
};

class CudaIpc final : public ChannelFactory {
 public:
  [[nodiscard]] std::string_view name() const override { return "cuda_ipc"; }
  [[nodiscard]] Reach reach() const override { return Reach::kHost; }
  [[nodiscard]] Failure diagnose(const Config& /*config*/) const override { return std::nullopt; }
  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    return std::make_shared<IpcChannel>(host);
  }
};

}  // namespace
}  // namespace tensorway::channels

const tensorway::Plugin* tensorway_plugin() {
  static const tensorway::Plugin plugin{.add_to = [](tensorway::Registry& registry) {
    registry.add(std::make_shared<tensorway::channels::CudaIpc>());
  }};
  return &plugin;
}
