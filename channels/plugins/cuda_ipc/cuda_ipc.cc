#include <deque>

#include "common/device_channel.h"
#include "offer.h"
#include "tensorway/backend/plugin.h"

namespace tensorway::channels {
namespace {

using namespace std::chrono_literals;
using cuda::Offer;

constexpr std::size_t kStagingBytes = std::size_t{32} << 20;
constexpr std::size_t kStagingSlots = 3;

/// Together, under a second.
constexpr std::chrono::milliseconds kIdleMapping = 600ms;
constexpr std::chrono::milliseconds kSweepInterval = 200ms;

enum class Word : std::uint8_t { kProbe = 1, kOffer = 2, kStagedOffer = 3, kTaken = 4 };

std::vector<Chunk> chunks_of(Ranges ranges, bool staged) {
  return cut_into_chunks(ranges, staged ? kStagingBytes : SIZE_MAX);
}

struct Send : DeviceTransfer {
  bool wanted = false;
  /// Only if it is staged.
  std::vector<Chunk> chunks;
  std::size_t started = 0;
  /// By chunk: the staging buffers that the receiver has yet to read.
  std::map<std::size_t, Buffer> lent;
};

/// One chunk on its way into the receiver's memory.
struct Pull {
  std::size_t index = 0;
  Offer offer;
  std::vector<cuda::Mapping> mappings{};
};

struct Recv : DeviceTransfer {
  bool staged = false;
  std::vector<std::shared_ptr<Pull>> offered;
  std::vector<Chunk> chunks;
  std::vector<bool> started;
  std::size_t landed = 0;
};

/// Same-host channel: the receiver maps the sender's allocation, and its device copies straight out of it.
///
/// Memory that cannot be exported is first copied, on its device, into staging buffers that can. Those are
/// taken only after "go", so a transfer that nobody receives holds none.
///
/// A mapping keeps the sender's memory occupied even once that is freed, so the receiver closes idle ones.
class IpcChannel final : public DeviceChannel<Send, Recv> {
 public:
  explicit IpcChannel(ChannelHost& host) : DeviceChannel(host) {}

  // Whether two devices can share memory depends on the hardware, the driver, containers and what each
  // process is allowed to see. So the receiver simply tries.
  bool probe(Device source, Device target) override {
    auto sample = std::make_shared<std::pair<Buffer, Offer>>();
    samples_.push_back(sample);
    run_blocking(
        engine_,
        [this, sample, source] {
          sample->first = driver().allocate(source, 1, driver().copy_stream(source));
          sample->second =
              offer_own(chunks_of(std::array{Range{sample->first.bytes().data(), 1, source}}, false)[0]);
        },
        [this, self = keep(), sample, source, target](const Failure& failure) {
          if (aborted()) return;
          if (failure) return host_.probed(source, target, failure);
          tell(own_message().put(Word::kProbe).put(source).put(target).put(sample->second.allocations[0]));
        });
    return true;
  }

 private:
  /// Without the lock.
  [[nodiscard]] Offer offer_own(const Chunk& chunk) const {
    std::optional<Offer> offer = Offer::of(driver(), chunk);
    if (!offer)
      throw InvalidArgument("the CUDA driver does not export memory on " + to_string(chunk[0].device));
    return std::move(*offer);
  }

  void on_message(WireReader& message) override {
    const auto word = message.get<Word>();
    if (word == Word::kProbe) return on_probe(message);
    const auto id = message.get<TransferId>();
    const auto index = message.get<std::size_t>();
    if (word == Word::kTaken) return on_taken(id, index);
    if (!peer_ || (word != Word::kOffer && word != Word::kStagedOffer))
      throw InvalidMessage("it makes an offer out of turn");
    const std::shared_ptr<Recv> transfer = incoming(id);
    if (transfer->chunks.empty()) transfer->staged = word == Word::kStagedOffer;
    transfer->offered.push_back(std::make_shared<Pull>(Pull{index, Offer::read(message)}));
    for (const cuda::Exported& allocation : transfer->offered.back()->offer.allocations) {
      if (allocation.owner != peer_) throw InvalidMessage("it offers the memory of another process");
    }
    if (transfer->chosen) on_recv(transfer);
  }

  void on_probe(WireReader& message) {
    const auto source = message.get<Device>();
    const auto target = message.get<Device>();
    const auto sample = message.get<cuda::Exported>();
    peer_ = sample.owner;
    run_blocking(
        engine_, [this, target, sample] { cuda::open_mapping(driver(), target, sample); },
        [this, self = keep(), source, target](const Failure& failure) {
          answer_probe(source, target, failure);
          if (!failure) keep_sweeping();
        });
  }

  // The sender.

  void on_send(const std::shared_ptr<Send>& transfer) override {
    auto offers = std::make_shared<std::vector<Offer>>();
    ++transfer->busy;
    run_step(
        engine_,
        [this, offers, ranges = transfer->ranges] {
          for (const Chunk& chunk : chunks_of(ranges, false)) {
            std::optional<Offer> offer = Offer::of(driver(), chunk);
            if (!offer) return offers->clear();
            offers->push_back(std::move(*offer));
          }
        },
        [this, self = keep(), transfer, offers](const Failure& failure) {
          if (failure) end(transfer, failure);
          for (std::size_t i = 0; i < offers->size() && transfer->live(); ++i)
            make(Word::kOffer, transfer->id, i, (*offers)[i]);
          if (offers->empty() && transfer->live()) choose_staging(transfer);
          job_done(transfer);
        });
  }

  void make(Word word, TransferId id, std::size_t index, const Offer& offer) {
    WireWriter message = own_message().put(word).put(id).put(index);
    offer.write(message);
    tell(message);
  }

  void choose_staging(const std::shared_ptr<Send>& transfer) {
    host_.note_staged(total_size(transfer->ranges),
                      "the memory cannot be exported, as with expandable segments or cudaMallocAsync");
    transfer->chunks = chunks_of(transfer->ranges, true);
    if (transfer->wanted) take_turn(transfer);
  }

  void on_go(const std::shared_ptr<Send>& transfer) override {
    if (std::exchange(transfer->wanted, true)) throw InvalidMessage("it asks for a transfer twice");
    if (!transfer->chunks.empty()) take_turn(transfer);
  }

  void take_turn(const std::shared_ptr<Send>& transfer) {
    turns_.push_back(transfer);
    start_staging();
  }

  void start_staging() {
    while (staging_ < kStagingSlots && !turns_.empty() && !aborted()) {
      const std::shared_ptr<Send> transfer = std::move(turns_.front());
      turns_.pop_front();
      if (!transfer->live()) continue;
      stage(transfer, transfer->started++);
      if (transfer->started < transfer->chunks.size()) turns_.push_back(transfer);
    }
  }

  void stage(const std::shared_ptr<Send>& transfer, std::size_t index) {
    auto slot = std::make_shared<std::pair<Buffer, Offer>>();
    ++staging_;
    ++transfer->busy;
    const auto start = [this, slot, &chunk = transfer->chunks[index]] {
      const Device device = chunk[0].device;
      // All of one size, so that the same few are used, and stay mapped, again and again.
      slot->first = driver().allocate(device, kStagingBytes, driver().copy_stream(device));
      const std::vector<DeviceCopy> copies = copies_between(chunk, slot->first.bytes().data(), Way::kGather);
      Chunk packed;
      for (const DeviceCopy& copy : copies)
        packed.push_back({static_cast<std::byte*>(copy.target), copy.size, device});
      slot->second = offer_own(packed);
      return start_copies(driver(), device, copies);
    };
    engine_.watch(start_then_watch(start),
                  [this, self = keep(), transfer, index, slot](const Failure& failure) {
                    if (failure) end(transfer, failure);
                    if (transfer->live()) {
                      transfer->lent.emplace(index, slot->first);
                      make(Word::kStagedOffer, transfer->id, index, slot->second);
                    } else {
                      --staging_;
                    }
                    job_done(transfer);
                    start_staging();
                  });
  }

  void on_taken(TransferId id, std::size_t index) {
    const std::shared_ptr<Send> transfer = find_send(id);
    if (!transfer) return;
    auto taken = transfer->lent.extract(index);
    if (taken.empty()) throw InvalidMessage("it returns a staging buffer that it was not lent");
    engine_.dispose(std::move(taken.mapped().owner));
    --staging_;
    start_staging();
  }

  // If the receiver is still reading them, what it gets no longer counts.
  void on_send_ended(const std::shared_ptr<Send>& transfer) override {
    for (auto& entry : std::exchange(transfer->lent, {})) {
      engine_.dispose(std::move(entry.second.owner));
      --staging_;
    }
    start_staging();
  }

  // The receiver.

  void on_recv(const std::shared_ptr<Recv>& transfer) override {
    for (const std::shared_ptr<Pull>& pull : std::exchange(transfer->offered, {})) {
      if (!transfer->live()) return;
      if (transfer->chunks.empty()) transfer->chunks = chunks_of(transfer->ranges, transfer->staged);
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
    const auto start = [this, pull, &chunk, mapped]() -> std::function<bool()> {
      while (!mapped()) {
        cuda::Mapping mapping =
            cuda::find_mapping(chunk[0].device, pull->offer.allocations[pull->mappings.size()]);
        if (!mapping) return [] { return true; };
        pull->mappings.push_back(std::move(mapping));
      }
      return start_copies(driver(), chunk[0].device, pull->offer.copies_into(chunk, pull->mappings));
    };
    const auto open = [this, pull, &chunk, mapped] {
      while (!mapped())
        pull->mappings.push_back(
            cuda::open_mapping(driver(), chunk[0].device, pull->offer.allocations[pull->mappings.size()]));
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
    pull.mappings.clear();
    if (failure || ++transfer->landed == transfer->chunks.size()) answer(*transfer, failure);
    if (transfer->staged && transfer->live())
      tell(own_message().put(Word::kTaken).put(transfer->id).put(pull.index));
    job_done(transfer);
    keep_sweeping();
  }

  void keep_sweeping() {
    if (aborted()) return sweep(0ms);
    used_since_sweep_ = true;
    if (std::exchange(sweeping_, true) || !host_.config().cuda_ipc_close_idle) return;
    sweep_timer_ = engine_.start_timer(kSweepInterval, [this] { sweep(kIdleMapping); });
  }

  void sweep(std::chrono::milliseconds age) {
    auto more = std::make_shared<bool>(false);
    used_since_sweep_ = false;
    run_blocking(
        engine_, [this, more, age, peer = *peer_] { *more = cuda::close_idle_mappings(driver(), peer, age); },
        [this, self = keep(), more](const Failure& /*failure*/) {
          // A mapping may have been opened since the sweep looked.
          sweeping_ = false;
          if (!aborted() && (*more || used_since_sweep_)) keep_sweeping();
        });
  }

  void on_abort(const Error& /*reason*/) override {
    engine_.cancel_timer(sweep_timer_);
    if (sweeping_) sweep(0ms);
  }

  /// What the probes exported.
  std::vector<std::shared_ptr<void>> samples_;
  std::deque<std::shared_ptr<Send>> turns_;
  std::size_t staging_ = 0;

  /// The sender's process, from its first probe on.
  std::optional<Nonce> peer_;
  bool sweeping_ = false;
  bool used_since_sweep_ = false;
  Engine::TimerId sweep_timer_;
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
