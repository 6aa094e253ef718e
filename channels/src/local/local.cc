#include <map>
#include <mutex>
#include <set>

#include "pull_channel.h"
#include "tensorway/backend/offload.h"
#include "tensorway/backend/process.h"
#include "tensorway/channels.h"

namespace tensorway::channels {
namespace {

/// Who is reading one end's buffers. The ends may belong to different contexts, so it has a lock of its own.
struct Readers {
  std::mutex mutex;
  /// The generation words may be gone.
  bool closed = false;
  /// For each copy under way, the generation of its offer.
  std::multiset<std::uint64_t> generations;
};

/// Puts `readers` under `key` in the one directory of the process, and takes out what was there. That is how
/// the two ends of a channel find each other.
std::shared_ptr<Readers> exchange_entry(const Nonce& key, std::shared_ptr<Readers> readers) {
  // Never destroyed, since channels may close during exit. Locked across a fork, so the child can use it.
  static auto& mutex = *new std::mutex;
  static auto& directory = *[] {
    pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
    return new std::map<Nonce, std::shared_ptr<Readers>>;
  }();
  const std::lock_guard lock(mutex);
  const auto old = directory.extract(key);
  if (readers) directory.emplace(key, std::move(readers));
  return old.empty() ? nullptr : old.mapped();
}

/// Both ends are in one process, so the receiver simply copies.
class LocalChannel final : public PullChannel {
 public:
  explicit LocalChannel(ChannelHost& host) : PullChannel(host), registry_(host.registry()) {}

  void open() override {
    exchange_entry(key_, own_);
    send_setup(key_);
  }

  void abort(const Error& reason) override {
    exchange_entry(key_, nullptr);
    std::unique_lock lock(own_->mutex);
    own_->closed = true;
    lock.unlock();
    PullChannel::abort(reason);
  }

 private:
  void on_setup(WireReader& message) override {
    if (peer_) throw InvalidMessage("it opens the channel twice");
    peer_ = exchange_entry(message.get<Nonce>(), nullptr);
    host_.opened(peer_ ? Failure() : Closed("the other end has closed"));
  }

  /// Throws if the sender has taken the offer back. Otherwise its memory stays for as long as the result
  /// does. A sender that has timed out may still write it, so call this again after the copy.
  std::shared_ptr<void> pin(const Generation& generation) const {
    const std::lock_guard lock(peer_->mutex);
    generation.check(peer_->closed ? 0 : generation.address->load());
    return {nullptr, [peer = peer_, entry = peer_->generations.insert(generation.value)](void* /*nothing*/) {
              const std::lock_guard unpinning(peer->mutex);
              peer->generations.erase(entry);
            }};
  }

  void copy(Pieces& pieces, const Generation& generation) const override {
    const std::shared_ptr<void> pinned = pin(generation);
    for (std::size_t i = 0; i < pieces.local.size(); ++i)
      std::memmove(pieces.local[i].iov_base, pieces.remote[i].iov_base, pieces.local[i].iov_len);
    pin(generation);
  }

  void start(const std::shared_ptr<Pull>& pull) override {
    const Device target = pull->ranges()[0].device;
    const Device source = pull->ranges()[0].peer_device;
    if (target.is_cpu() && source.is_cpu()) return PullChannel::start(pull);
    // A copy to or from the CPU keeps its thread busy.
    const Pieces pieces = pull->claim(target.is_cpu() || source.is_cpu() ? kStepBytes : SIZE_MAX);
    std::vector<DeviceCopy> copies;
    for (std::size_t i = 0; i < pieces.local.size(); ++i)
      copies.push_back({pieces.local[i].iov_base, pieces.remote[i].iov_base, pieces.local[i].iov_len});
    const auto enqueue = [this, copies, source, target, generation = pull->generation] {
      const Device copier = target.is_cpu() ? source : target;
      const std::shared_ptr<void> pinned = pin(generation);
      return [this, pinned, generation,
              copied = start_copies(registry_.driver(copier.type), copier, copies, source)] {
        if (!copied()) return false;
        pin(generation);
        return true;
      };
    };
    engine_.watch(start_then_watch(enqueue), [this, self = shared_from_this(), pull](const Failure& failure) {
      pull->end_copy(failure);
      if (pull->live()) start(pull);
    });
  }

  void await_readers(const std::shared_ptr<Offer>& offer, std::uint64_t generation) override {
    const auto unread = [own = own_, generation] {
      const std::lock_guard lock(own->mutex);
      return !own->generations.contains(generation);
    };
    if (unread()) return;
    offer->begin_copy();
    engine_.watch(unread, [offer](const Failure& /*failure*/) { offer->end_copy(); });
  }

  /// A copy, since a step may outlast the context.
  const Registry registry_;
  const Nonce key_ = random_nonce();
  const std::shared_ptr<Readers> own_ = std::make_shared<Readers>();
  /// Constant once the channel has opened.
  std::shared_ptr<Readers> peer_;
};

class Local final : public ChannelFactory {
 public:
  [[nodiscard]] std::string_view name() const override { return "local"; }
  [[nodiscard]] Reach reach() const override { return Reach::kProcess; }
  [[nodiscard]] bool carries(DeviceType /*source*/, DeviceType /*target*/) const override { return true; }
  [[nodiscard]] Failure diagnose(const Config& /*config*/) const override { return std::nullopt; }
  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    return std::make_shared<LocalChannel>(host);
  }
};

}  // namespace

std::shared_ptr<const ChannelFactory> local() { return std::make_shared<Local>(); }

}  // namespace tensorway::channels
