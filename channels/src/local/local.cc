
#include <cstring>
#include <map>
#include <mutex>
#include <set>
#include <shared_mutex>

#include "pull_channel.h"
#include "tensorway/backend/offload.h"
#include "tensorway/backend/process.h"
#include "tensorway/channels.h"

namespace tensorway::channels {
namespace {

/// One end's leave to read its buffers. The two ends may belong to different contexts, so it has a lock of
/// its own, which a reader holds for one step.
struct Access {
  /// Taken briefly before `readers`, so that a stream of readers cannot keep the owner waiting.
  std::mutex turnstile;
  std::shared_mutex readers;
  bool closed = false;
  /// The generations of the offers that a device is reading, which takes longer than a step. Under
  /// `turnstile`.
  std::multiset<std::uint64_t> read_by_devices;
};

/// Where the two ends of a channel find each other: in the one process that they share.
class Directory {
 public:
  static Directory& instance() {
    // Never destroyed, since channels may close during exit; held across a fork, so the child can use it.
    static Directory& directory = []() -> Directory& {
      pthread_atfork([] { instance().mutex_.lock(); }, [] { instance().mutex_.unlock(); },
                     [] { instance().mutex_.unlock(); });
      return *new Directory;
    }();
    return directory;
  }

  void put(const Nonce& key, std::shared_ptr<Access> access) {
    const std::lock_guard lock(mutex_);
    entries_.emplace(key, std::move(access));
  }

  std::shared_ptr<Access> take(const Nonce& key) {
    const std::lock_guard lock(mutex_);
    const auto entry = entries_.extract(key);
    return entry.empty() ? nullptr : entry.mapped();
  }

 private:
  std::mutex mutex_;
  std::map<Nonce, std::shared_ptr<Access>> entries_;
};

/// Both ends are in one process, so the receiver simply copies.
class LocalChannel final : public PullChannel {
 public:
  explicit LocalChannel(ChannelHost& host)
      : PullChannel(host), engine_(host.engine()), registry_(host.registry()) {}

  void open() override {
    Directory::instance().put(key_, own_);
    send_setup(key_);
  }

 private:
  void on_setup(WireReader& message) override {
    if (peer_) throw InvalidMessage("it opens the channel twice");
    peer_ = Directory::instance().take(message.get<Nonce>());
    host_.opened(peer_ ? Failure() : Closed("the other end has closed"));
  }

  void pull(std::span<iovec> remote, std::span<iovec> local, const Generation& generation) const override {
    std::unique_lock turn(peer_->turnstile);
    const std::shared_lock reading(peer_->readers);
    turn.unlock();
    generation.check(peer_->closed ? 0 : generation.address->load());
    for (std::size_t i = 0; i < local.size(); ++i)
      std::memmove(local[i].iov_base, remote[i].iov_base, local[i].iov_len);
  }

  std::function<bool()> pull_by_device(std::span<const iovec> remote, std::span<const iovec> local,
                                       const Range& target, const Generation& generation) override {
    std::vector<DeviceCopy> copies;
    for (std::size_t i = 0; i < local.size(); ++i)
      copies.push_back({local[i].iov_base, remote[i].iov_base, local[i].iov_len});
    return start_then_watch([this, copies = std::move(copies), target, generation] {
      const Device copier = target.device.is_cpu() ? target.peer_device : target.device;
      DeviceDriver& driver = registry_.driver(copier.type);

      const auto check = [this, generation] {
        generation.check(peer_->closed ? 0 : generation.address->load());
      };

      std::unique_lock turn(peer_->turnstile);
      check();
      const auto entry = peer_->read_by_devices.insert(generation.value);
      turn.unlock();
      const std::shared_ptr<void> reading(nullptr, [peer = peer_, entry](void* /*nothing*/) {
        const std::lock_guard lock(peer->turnstile);
        peer->read_by_devices.erase(entry);
      });
      return [this, reading, check, copied = start_copies(driver, copier, copies, target.peer_device)] {
        if (!copied()) return false;
        // Again, since a sender that has timed out does not wait for the release before it writes.
        const std::lock_guard lock(peer_->turnstile);
        check();
        return true;
      };
    });
  }

  void after_devices(std::uint64_t generation, Task then) override {
    engine_.watch(
        [own = own_, generation] {
          const std::lock_guard lock(own->turnstile);
          return !own->read_by_devices.contains(generation);
        },
        [then = std::move(then)](const Failure& /*failure*/) { then(); });
  }

  void shut_out_readers(bool closing) override {
    if (closing) Directory::instance().take(key_);
    // Waits out the steps under way, which are short and take no other lock.
    const std::lock_guard turn(own_->turnstile);
    const std::lock_guard no_readers(own_->readers);
    own_->closed = closing;
  }

  Engine& engine_;
  /// A copy, since a step may outlast the context.
  const Registry registry_;
  const Nonce key_ = random_nonce();
  const std::shared_ptr<Access> own_ = std::make_shared<Access>();
  /// Constant once the channel has opened.
  std::shared_ptr<Access> peer_;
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
