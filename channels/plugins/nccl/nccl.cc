#include <cstdlib>
#include <deque>
#include <set>

#include "common/device_channel.h"
#include "communicator.h"
#include "tensorway/backend/plugin.h"

namespace tensorway::channels {
namespace {

using namespace std::chrono_literals;

/// How much longer a transfer may run once its sender has timed out. NCCL cannot take back just one.
constexpr Clock::duration kGrace = 2s;

enum class Word : std::uint8_t { kWant = 1, kJoin = 2, kJoined = 3, kCommit = 4, kOrder = 5 };

/// Throws `InvalidArgument` for a variable of NCCL's that overrides what this channel relies on.
void check_environment() {
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
  if (blocking != nullptr && std::strtol(blocking, nullptr, 0) != 0)
    throw InvalidArgument("NCCL_COMM_BLOCKING would make NCCL block tensorway's threads; unset it");
  if (std::getenv("NCCL_COMM_ID") != nullptr)
    throw InvalidArgument("NCCL_COMM_ID would give every pair of GPUs the same communicator; unset it");
}

struct Transfer : DeviceTransfer {
  bool sending = false;
  /// It is counted as busy, and will be launched whatever happens to it.
  bool committed = false;
  Engine::TimerId deadline;
  /// Of a receive that was stopped before the sender's commitment came: what takes the place of its memory.
  std::vector<Range> dropped;
  Buffer scratch;
};

/// One device here and one at the peer. Owned by the progress lock.
struct Pair {
  Device own;
  Device peer;
  bool asked = false;
  bool joining = false;
  /// Ends that have yet to report.
  int unreported = 2;
  bool peer_reported = false;
  Failure failure{};
  Engine::TimerId deadline{};

  std::shared_ptr<nccl::Communicator> communicator{};
  /// In the agreed order. The first is running, unless the pair has failed.
  std::deque<std::shared_ptr<Transfer>> queue{};
};

/// Sends and receives through NCCL, on one communicator for each pair of devices.
///
/// NCCL matches operations by their order alone, and each blocks the device until its counterpart runs. So
/// after "go" the sender commits to the transfer, the end that dialled gives it its place among those of both
/// directions, and both ends launch in that order. A failure or a missed deadline ends the pipe.
class NcclChannel final : public DeviceChannel<Transfer, Transfer> {
 public:
  explicit NcclChannel(ChannelHost& host) : DeviceChannel(host), leads_(host.dialled()) {}

  bool probe(Device source, Device target) override {
    Pair& pair = pair_of(source, target);
    pair.asked = true;
    leads_ ? invite(pair) : tell(about(pair, Word::kWant));
    report(pair);
    return true;
  }

 private:
  Pair& pair_of(Device own, Device peer) {
    return pairs_.try_emplace({own, peer}, Pair{own, peer}).first->second;
  }
  Pair& pair_of(const Transfer& transfer) {
    return pair_of(transfer.ranges[0].device, transfer.ranges[0].peer_device);
  }
  static WireWriter about(const Pair& pair, Word word) {
    return std::move(own_message().put(word).put(pair.peer).put(pair.own));
  }

  void on_message(WireReader& message) override {
    const auto word = message.get<Word>();
    if (word == Word::kCommit) return on_commit(message.get<TransferId>());
    if (word == Word::kOrder) return on_order(message.get<TransferId>());
    const auto own = message.get<Device>();
    Pair& pair = pair_of(own, message.get<Device>());
    if (word == Word::kWant && leads_) return invite(pair);
    if (word == Word::kJoined && !std::exchange(pair.peer_reported, true))
      return count_report(pair, get_failure(message));
    if (word != Word::kJoin || leads_ || std::exchange(pair.joining, true))
      throw InvalidMessage("it speaks of a communicator out of turn");
    create(pair, message.get<ncclUniqueId>());
  }

  // Setting up a pair.

  void invite(Pair& pair) {
    if (!std::exchange(pair.joining, true)) create(pair, std::nullopt);
  }

  void create(Pair& pair, std::optional<ncclUniqueId> given) {
    auto made = std::make_shared<std::pair<std::shared_ptr<nccl::Communicator>, ncclUniqueId>>();
    pair.deadline = engine_.start_timer(host_.config().connect_timeout, [this, &pair] {
      joined(pair, PeerLost("NCCL did not connect within connect_timeout_s; check NCCL_SOCKET_IFNAME"));
    });
    run_blocking(
        engine_,
        [this, made, given, device = pair.own] {
          check_environment();
          driver().with_device(device, [&] { made->second = given ? *given : nccl::unique_id(); });
          made->first = std::make_shared<nccl::Communicator>(driver(), device, leads_);
        },
        [this, self = keep(), &pair, made](const Failure& failure) {
          if (failure || pair.failure) return joined(pair, failure);
          pair.communicator = made->first;
          if (leads_) tell(about(pair, Word::kJoin).put(made->second));
          join(pair, made->second);
        });
  }

  void join(Pair& pair, const ncclUniqueId& id) {
    run_blocking(
        engine_, [communicator = pair.communicator, id] { communicator->join(id); },
        [this, self = keep(), &pair](const Failure& failure) {
          if (failure || pair.failure) return joined(pair, failure);
          engine_.watch([communicator = pair.communicator] { return communicator->poll(); },
                        [this, self, &pair](const Failure& outcome) { joined(pair, outcome); });
        });
  }

  void joined(Pair& pair, const Failure& failure) {
    if (pair.failure) return;
    engine_.cancel_timer(pair.deadline);
    WireWriter message = about(pair, Word::kJoined);
    tell(put_failure(message, failure));
    count_report(pair, failure);
  }

  void count_report(Pair& pair, const Failure& failure) {
    --pair.unreported;
    if (failure) give_up(pair, *failure);
    report(pair);
  }

  void report(const Pair& pair) {
    if (pair.asked && (pair.failure || pair.unreported == 0) && !aborted())
      host_.probed(pair.own, pair.peer, pair.failure);
  }

  /// The transfers are released only once the abort has made the device let go of them.
  void give_up(Pair& pair, const Error& reason) {
    if (pair.failure) return;
    pair.failure = reason;
    engine_.cancel_timer(pair.deadline);
    if (!pair.communicator) return;
    run_blocking(
        engine_, [communicator = pair.communicator] { communicator->abort(); },
        [this, self = keep(), queue = std::exchange(pair.queue, {})](const Failure& /*failure*/) {
          for (const auto& transfer : queue) job_done(transfer);
        });
  }

  // Agreeing on the order.

  void on_send(const std::shared_ptr<Transfer>& transfer) override { transfer->sending = true; }

  void on_go(const std::shared_ptr<Transfer>& transfer) override {
    commit(transfer);
    tell(own_message().put(Word::kCommit).put(transfer->id));
    leads_ ? enqueue(transfer) : unordered_.push_back(transfer);
  }

  void on_commit(TransferId id) {
    const std::shared_ptr<Transfer> transfer = find_receive(id);
    if (!transfer || transfer->ended ||
        (transfer->dropped.empty() && (!transfer->chosen || !transfer->live())))
      throw InvalidMessage("it commits to a transfer that was not asked for");
    commit(transfer);
    if (leads_) tell(own_message().put(Word::kOrder).put(id));
    enqueue(transfer);
  }

  // The sender's commitment may be on its way, and then its kernel needs a counterpart.
  bool on_recv_stopped(const std::shared_ptr<Transfer>& transfer) override {
    if (transfer->committed) return transfer->busy == 0;
    transfer->dropped.assign(transfer->ranges.begin(), transfer->ranges.end());
    transfer->ranges = transfer->dropped;
    return true;
  }

  void on_order(TransferId id) {
    if (unordered_.empty() || unordered_.front()->id != id)
      throw InvalidMessage("it orders a transfer out of turn");
    const std::shared_ptr<Transfer> transfer = std::move(unordered_.front());
    unordered_.pop_front();
    enqueue(transfer);
  }

  void commit(const std::shared_ptr<Transfer>& transfer) {
    const Pair& pair = pair_of(*transfer);
    if (pair.unreported > 0 || pair.failure || std::exchange(transfer->committed, true))
      throw InvalidMessage("it starts a transfer twice, or without a communicator");
    ++transfer->busy;
    committed_.insert(transfer);
  }

  // Running.

  void enqueue(const std::shared_ptr<Transfer>& transfer) {
    Pair& pair = pair_of(*transfer);
    pair.queue.push_back(transfer);
    if (pair.queue.size() == 1) launch(pair);
  }

  void launch(Pair& pair) {
    const std::shared_ptr<Transfer> transfer = pair.queue.front();
    // Allows for a link as slow as 10 MB/s.
    const auto limit =
        host_.config().connect_timeout + std::chrono::microseconds(total_size(transfer->ranges) / 10);
    pair.deadline = engine_.start_timer(limit, [this] {
      host_.fail(PeerLost(
          "an NCCL transfer is stuck; communicators that share a device may be waiting for each other"));
    });
    // A copy of the ranges, since an abort may release the transfer before this has run.
    auto start = [this, communicator = pair.communicator, transfer, drops = !transfer->dropped.empty(),
                  ranges = std::vector(transfer->ranges.begin(), transfer->ranges.end())]() mutable {
      if (drops) {
        const std::size_t longest = std::ranges::max(ranges, {}, &Range::size).size;
        transfer->scratch =
            driver().allocate(ranges[0].device, longest, driver().copy_stream(ranges[0].device));
        for (Range& range : ranges) range.data = transfer->scratch.bytes().data();
      }
      communicator->transfer(ranges, transfer->sending);
      return [communicator] { return communicator->poll(); };
    };
    engine_.watch(start_then_watch(start), [this, self = keep(), &pair, transfer](const Failure& failure) {
      if (pair.failure) return;
      if (failure) return host_.fail(*failure);
      engine_.cancel_timer(pair.deadline);
      engine_.cancel_timer(transfer->deadline);
      committed_.erase(transfer);
      pair.queue.pop_front();
      if (!pair.queue.empty()) launch(pair);
      if (!transfer->sending) answer(*transfer, std::nullopt);
      job_done(transfer);
    });
  }

  void on_send_ended(const std::shared_ptr<Transfer>& transfer) override {
    if (transfer->busy == 0 || !transfer->failure || aborted()) return;
    transfer->deadline = engine_.start_timer(kGrace, [this] {
      host_.fail(PeerLost("an NCCL transfer outlasted its time-out, so its communicator was aborted"));
    });
  }

  void on_abort(const Error& reason) override {
    for (const auto& transfer : std::exchange(committed_, {})) engine_.cancel_timer(transfer->deadline);
    for (const auto& transfer : std::exchange(unordered_, {})) job_done(transfer);
    for (auto& entry : pairs_) give_up(entry.second, reason);
  }

  const bool leads_;
  std::map<std::pair<Device, Device>, Pair> pairs_;
  std::set<std::shared_ptr<Transfer>> committed_;
  /// Sends that wait for the leader to give them their place.
  std::deque<std::shared_ptr<Transfer>> unordered_;
};

class Nccl final : public ChannelFactory {
 public:
  [[nodiscard]] std::string_view name() const override { return "nccl"; }
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }
  [[nodiscard]] Failure diagnose(const Config& /*config*/) const override {
    return attempt(ErrorKind::kInvalidArgument, check_environment);
  }
  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    return std::make_shared<NcclChannel>(host);
  }
};

}  // namespace
}  // namespace tensorway::channels

const tensorway::Plugin* tensorway_plugin() {
  static const tensorway::Plugin plugin{.add_to = [](tensorway::Registry& registry) {
    tensorway::nccl::check_version();
    registry.add(std::make_shared<tensorway::channels::Nccl>());
  }};
  return &plugin;
}
