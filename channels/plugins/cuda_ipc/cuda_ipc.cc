#include <deque>
#include <numeric>

#include "common/device_channel.h"
#include "offer.h"
#include "outbox.h"
#include "tensorway/backend/long_lived.h"
#include "tensorway/backend/plugin.h"

namespace tensorway::channels {
namespace {

using cuda::Offer;
using cuda::Outbox;

enum class Word : std::uint8_t { kProbe = 1, kOffer = 2, kTaken = 3, kRecall = 4 };

/// In place of the size of a slot: the transfer is read where it lies.
constexpr std::size_t kInPlace = SIZE_MAX;

struct Send : DeviceTransfer {
  bool wanted = false;
  /// If it is read in place: for each range, the loan that has it.
  std::vector<std::shared_ptr<cuda::Loan>> loans;

  /// The rest is for one that goes through the outbox.
  Device device;
  std::vector<Chunk> chunks;
  std::size_t started = 0;
  /// By chunk: the slots that the receiver has yet to read.
  std::map<std::size_t, std::size_t> slots;
};

/// One chunk on its way into the receiver's memory.
struct Pull {
  std::size_t index = 0;
  Offer offer;
  /// These two go by the offer's allocations.
  std::vector<std::shared_ptr<cuda::Import>> imports{};
  std::vector<std::byte*> mappings{};
};

struct Recv : DeviceTransfer {
  std::size_t slot_bytes = kInPlace;
  std::vector<std::shared_ptr<Pull>> offered;
  std::vector<Chunk> chunks;
  std::vector<bool> started;
  std::size_t landed = 0;
};

/// Same-host channel: the receiver's device copies out of memory that the sender has lent it.
///
/// That is never memory which its owner could free meanwhile. As a rule it is the sender's outbox, whose
/// slots are taken only after "go", so a transfer that nobody receives holds none. Memory that is declared
/// long-lived is lent itself, and recalled when the declaration is withdrawn.
class IpcChannel final : public DeviceChannel<Send, Recv> {
 public:
  explicit IpcChannel(ChannelHost& host) : DeviceChannel(host) {}

  // Whether two devices can share memory depends on the hardware, the driver, containers and what each
  // process is allowed to see. So the receiver simply tries.
  bool probe(Device source, Device target) override {
    std::shared_ptr<Outbox>& outbox = sources_[source].outbox;
    if (!outbox) outbox = std::make_shared<Outbox>(source, host_.config().cuda_ipc_outbox);
    run_blocking(
        engine_, [this, outbox] { outbox->allocate(driver()); },
        [this, self = keep(), outbox, source, target](const Failure& failure) {
          if (aborted()) return;
          if (failure) return host_.probed(source, target, failure);
          tell(own_message().put(Word::kProbe).put(source).put(target).put(outbox->exported()));
        });
    return true;
  }

 private:
  /// One of the sender's devices.
  struct Source {
    Source() { std::iota(free_slots.begin(), free_slots.end(), 0); }

    std::shared_ptr<Outbox> outbox;
    std::vector<std::size_t> free_slots = std::vector<std::size_t>(Outbox::kSlots);
    std::deque<std::shared_ptr<Send>> turns;
  };

  struct Lent {
    std::shared_ptr<cuda::Loan> loan;
    std::shared_ptr<std::function<void()>> on_withdrawal;
  };

  void on_message(WireReader& message) override {
    const auto word = message.get<Word>();
    if (word == Word::kProbe) return on_probe(message);
    if (word == Word::kRecall) return static_cast<void>(imports_.erase(message.get<cuda::LoanId>()));
    const auto id = message.get<TransferId>();
    const auto index = message.get<std::size_t>();
    if (word == Word::kTaken) return on_taken(id, index);
    if (word != Word::kOffer) throw InvalidMessage("it sends a word of another protocol");
    on_offer(incoming(id), index, message);
  }

  void on_abort(const Error& /*reason*/) override {
    for (auto& entry : sources_) {
      entry.second.outbox.reset();
      entry.second.turns.clear();
    }
    lent_.clear();
    imports_.clear();
  }

  // The sender.

  void on_send(const std::shared_ptr<Send>& transfer) override {
    transfer->device = transfer->ranges[0].device;
    for (const Range& range : transfer->ranges) {
      std::shared_ptr<cuda::Loan> loan = lend(range);
      if (!loan) return choose_outbox(transfer);
      transfer->loans.push_back(std::move(loan));
    }
    auto offers = std::make_shared<std::vector<Offer>>();
    ++transfer->busy;
    run_step(
        engine_,
        [this, offers, ranges = transfer->ranges, loans = transfer->loans] {
          *offers = offer_in_place(ranges, loans);
        },
        [this, self = keep(), transfer, offers](const Failure& failure) {
          if (failure) end(transfer, failure);
          if (transfer->live()) start_in_place(transfer, *offers);
          job_done(transfer);
        });
  }

  /// Null unless the range is long-lived.
  std::shared_ptr<cuda::Loan> lend(const Range& range) {
    const std::shared_ptr<LongLived> memory = LongLived::find(range.data, range.size);
    if (!memory) return nullptr;
    if (const auto found = lent_.find(memory.get()); found != lent_.end()) return found->second.loan;
    engine_.dispose(memory);
    Lent lent;
    if (attempt(ErrorKind::kInvalidArgument, [&] { lent.loan = std::make_shared<cuda::Loan>(memory); }))
      return nullptr;
    lent.on_withdrawal = std::make_shared<std::function<void()>>(
        [this, weak = std::weak_ptr(keep()), engine = engine_.shared_from_this(), key = memory.get()] {
          const std::shared_ptr<void> self = weak.lock();
          const Engine::Lock lock(*engine);
          if (self) recall(key);
        });
    if (!memory->on_withdrawal(lent.on_withdrawal)) return nullptr;
    return lent_.emplace(memory.get(), std::move(lent)).first->second.loan;
  }

  /// Transfers that have been offered keep the loan, at both ends, until they are over.
  void recall(const LongLived* memory) {
    const auto node = lent_.extract(memory);
    if (node.empty()) return;
    tell(own_message().put(Word::kRecall).put(node.mapped().loan->id()));
    node.mapped().loan->recalled = true;
  }

  /// Without the lock. Empty if a range cannot be exported.
  std::vector<Offer> offer_in_place(Ranges ranges, std::span<const std::shared_ptr<cuda::Loan>> loans) const {
    std::vector<Offer> offers;
    auto loan = loans.begin();
    for (const Chunk& chunk : cut_into_chunks(ranges, kInPlace)) {
      Offer& offer = offers.emplace_back();
      for (const Range& piece : chunk) {
        const auto allocation = (*loan++)->export_around(driver(), piece.device, piece.data);
        if (!allocation || !allocation->holds(cuda::address_of(piece.data), piece.size)) return {};
        offer.add(*allocation, piece.data);
      }
    }
    return offers;
  }

  void start_in_place(const std::shared_ptr<Send>& transfer, const std::vector<Offer>& offers) {
    if (offers.empty()) {
      host_.note_staged(total_size(transfer->ranges),
                        "exposed memory cannot be exported, as with expandable segments, cudaMallocAsync or "
                        "an allocation that is no multiple of 2 MiB");
    }
    // An offer behind its recall would never be recalled.
    const bool recalled =
        std::ranges::any_of(transfer->loans, [](const auto& loan) { return loan->recalled; });
    if (offers.empty() || recalled) return choose_outbox(transfer);
    for (std::size_t i = 0; i < offers.size(); ++i) make(transfer->id, i, kInPlace, offers[i]);
  }

  void make(TransferId id, std::size_t index, std::size_t slot_bytes, const Offer& offer) {
    WireWriter message = own_message().put(Word::kOffer).put(id).put(index).put(slot_bytes);
    offer.write(message);
    tell(message);
  }

  void choose_outbox(const std::shared_ptr<Send>& transfer) {
    transfer->loans.clear();
    transfer->chunks = cut_into_chunks(transfer->ranges, sources_.at(transfer->device).outbox->slot_bytes());
    if (transfer->wanted) take_turn(transfer);
  }

  void on_go(const std::shared_ptr<Send>& transfer) override {
    if (std::exchange(transfer->wanted, true)) throw InvalidMessage("it asks for a transfer twice");
    if (!transfer->chunks.empty()) take_turn(transfer);
  }

  void take_turn(const std::shared_ptr<Send>& transfer) {
    Source& source = sources_.at(transfer->device);
    source.turns.push_back(transfer);
    fill_slots(source);
  }

  void fill_slots(Source& source) {
    while (!source.free_slots.empty() && !source.turns.empty() && !aborted()) {
      const std::shared_ptr<Send> transfer = std::move(source.turns.front());
      source.turns.pop_front();
      if (!transfer->live()) continue;
      const std::size_t slot = source.free_slots.back();
      source.free_slots.pop_back();
      fill(source, slot, transfer, transfer->started++);
      if (transfer->started < transfer->chunks.size()) source.turns.push_back(transfer);
    }
  }

  void fill(Source& source, std::size_t slot, const std::shared_ptr<Send>& transfer, std::size_t index) {
    const std::vector<DeviceCopy> copies =
        copies_between(transfer->chunks[index], source.outbox->slot(slot), Way::kGather);
    Offer offer;
    for (const DeviceCopy& copy : copies) offer.add(source.outbox->exported(), copy.target);
    ++transfer->busy;
    engine_.watch(start_then_watch([this, copies, device = transfer->device] {
                    return start_copies(driver(), device, copies);
                  }),
                  [this, self = keep(), &source, outbox = source.outbox, slot, transfer, index,
                   offer](const Failure& failure) {
                    if (failure) end(transfer, failure);
                    if (transfer->live()) {
                      transfer->slots.emplace(index, slot);
                      make(transfer->id, index, outbox->slot_bytes(), offer);
                    } else {
                      source.free_slots.push_back(slot);
                    }
                    job_done(transfer);
                    fill_slots(source);
                  });
  }

  void on_taken(TransferId id, std::size_t index) {
    const std::shared_ptr<Send> transfer = find_send(id);
    if (!transfer) return;
    const auto taken = transfer->slots.extract(index);
    if (taken.empty()) throw InvalidMessage("it returns a slot that it was not lent");
    Source& source = sources_.at(transfer->device);
    source.free_slots.push_back(taken.mapped());
    fill_slots(source);
  }

  // If the receiver is still reading them, what it gets no longer counts.
  void on_send_ended(const std::shared_ptr<Send>& transfer) override {
    transfer->loans.clear();
    Source& source = sources_.at(transfer->device);
    for (const auto& entry : std::exchange(transfer->slots, {})) source.free_slots.push_back(entry.second);
    fill_slots(source);
  }

  // The receiver.

  const std::shared_ptr<cuda::Import>& import_of(const cuda::Exported& allocation) {
    std::shared_ptr<cuda::Import>& known = imports_[allocation.loan];
    if (!known) known = std::make_shared<cuda::Import>();
    return known;
  }

  void on_probe(WireReader& message) {
    const auto source = message.get<Device>();
    const auto target = message.get<Device>();
    const auto outbox = message.get<cuda::Exported>();
    run_blocking(
        engine_, [this, target, outbox, loan = import_of(outbox)] { loan->open(driver(), target, outbox); },
        [this, self = keep(), source, target](const Failure& failure) {
          answer_probe(source, target, failure);
        });
  }

  void on_offer(const std::shared_ptr<Recv>& transfer, std::size_t index, WireReader& message) {
    const auto slot_bytes = message.get<std::size_t>();
    if (slot_bytes < cuda::kExportUnit / Outbox::kSlots) throw InvalidMessage("its outbox is too small");
    if (transfer->chunks.empty()) transfer->slot_bytes = slot_bytes;
    const auto pull = std::make_shared<Pull>(Pull{index, Offer::read(message)});
    for (const cuda::Exported& allocation : pull->offer.allocations)
      pull->imports.push_back(import_of(allocation));
    transfer->offered.push_back(pull);
    if (transfer->chosen) on_recv(transfer);
  }

  // Or one that is never received would keep the sender's memory.
  void on_recv_ended(const std::shared_ptr<Recv>& transfer) override { transfer->offered.clear(); }

  void on_recv(const std::shared_ptr<Recv>& transfer) override {
    for (const std::shared_ptr<Pull>& pull : std::exchange(transfer->offered, {})) {
      if (!transfer->live()) return;
      if (transfer->chunks.empty())
        transfer->chunks = cut_into_chunks(transfer->ranges, transfer->slot_bytes);
      transfer->started.resize(transfer->chunks.size());
      if (pull->index >= transfer->chunks.size() || transfer->started[pull->index])
        return answer(*transfer, InvalidMessage("the sender's offer does not match its descriptor"));
      transfer->started[pull->index] = true;
      ++transfer->busy;
      copy(transfer, pull);
    }
  }

  /// Opening takes too long for a step. So if a mapping is missing, this has another thread open it, and
  /// starts again.
  void copy(const std::shared_ptr<Recv>& transfer, const std::shared_ptr<Pull>& pull) {
    const Chunk& chunk = transfer->chunks[pull->index];
    const auto mapped = [pull] { return pull->mappings.size() == pull->offer.allocations.size(); };
    const auto start = [this, pull, &chunk]() -> std::function<bool()> {
      for (std::size_t i = pull->mappings.size(); i < pull->imports.size(); ++i) {
        std::byte* mapping = pull->imports[i]->find(chunk[0].device, pull->offer.allocations[i]);
        if (mapping == nullptr) return [] { return true; };
        pull->mappings.push_back(mapping);
      }
      return start_copies(driver(), chunk[0].device, pull->offer.copies_into(chunk, pull->mappings));
    };
    const auto open = [this, pull, &chunk] {
      for (std::size_t i = pull->mappings.size(); i < pull->imports.size(); ++i)
        pull->mappings.push_back(
            pull->imports[i]->open(driver(), chunk[0].device, pull->offer.allocations[i]));
    };
    engine_.watch(
        start_then_watch(start), [this, self = keep(), transfer, pull, mapped, open](const Failure& failure) {
          if (failure || mapped() || !transfer->live()) return pulled(transfer, *pull, failure);
          run_blocking(engine_, open, [this, self, transfer, pull](const Failure& not_opened) {
            not_opened || !transfer->live() ? pulled(transfer, *pull, not_opened) : copy(transfer, pull);
          });
        });
  }

  void pulled(const std::shared_ptr<Recv>& transfer, Pull& pull, const Failure& failure) {
    pull.imports.clear();
    if (failure || ++transfer->landed == transfer->chunks.size()) answer(*transfer, failure);
    if (transfer->slot_bytes != kInPlace && transfer->live())
      tell(own_message().put(Word::kTaken).put(transfer->id).put(pull.index));
    job_done(transfer);
  }

  std::map<Device, Source> sources_;
  std::map<const LongLived*, Lent> lent_;
  /// Until the recall.
  std::map<cuda::LoanId, std::shared_ptr<cuda::Import>> imports_;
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
