#include <cstdlib>
#include <list>

#include "common/rendezvous_channel.h"
#include "communicator.h"
#include "tensorway/backend/plugin.h"

namespace tensorway::channels {
namespace {

using Operation = nccl::Communicator::Operation;

/// How much longer a transfer may run once its sender has timed out. NCCL cannot take back just one.
constexpr Clock::duration kGrace = std::chrono::seconds(2);

/// Throws `InvalidArgument` for a variable of NCCL's that overrides what this channel relies on.
void check_environment() {
  const char* blocking = std::getenv("NCCL_COMM_BLOCKING");
  if (blocking != nullptr && std::strtol(blocking, nullptr, 0) != 0)
    throw InvalidArgument("NCCL_COMM_BLOCKING would make NCCL block tensorway's threads; unset it");
  if (std::getenv("NCCL_COMM_ID") != nullptr)
    throw InvalidArgument("NCCL_COMM_ID would give every pair of GPUs the same communicator; unset it");
}

/// NCCL's sockets ask for no secret. It reads this variable once, when the process first uses it; "=" asks
/// for exactly that name.
void bind_sockets_to(const std::string& interface) {
  // NOLINTNEXTLINE(concurrency-mt-unsafe): NCCL has no other way to be told
  if (!interface.empty()) setenv("NCCL_SOCKET_IFNAME", ("=" + interface).c_str(), /*replace=*/0);
}

struct NcclLink;

/// A transfer that its sender has committed to. Both ends launch it, whatever happens to the transfer.
struct Job {
  TransferId id;
  NcclLink* link;
  Operation operation;
  std::vector<Chunk> chunks;
  /// Ends the transfer's copy.
  Completion done;
};

struct NcclLink : DeviceLink {
  std::shared_ptr<nccl::Communicator> communicator;
  /// The leader's.
  ncclUniqueId unique_id{};
  /// Of joining, and then of the job that is running.
  Engine::TimerId deadline;
  /// In the agreed order. The first is running.
  std::list<Job> jobs;
};

struct NcclTransfer : RendezvousTransfer<NcclLink> {
  /// Of a receive, from "go" until the commitment, even if it is stopped in between.
  std::vector<Chunk> chunks;
};

/// Sends and receives through NCCL, on one communicator for each pair of devices.
///
/// NCCL matches operations by their order alone, and each blocks the device until its counterpart runs. So
/// after "go" the sender commits to the transfer, the end that dialled (the leader) gives it its place among
/// those of both directions, and both ends launch in that order. A failure or a missed deadline ends the
/// pipe.
class NcclChannel final : public RendezvousChannel<NcclTransfer> {
 public:
  explicit NcclChannel(ChannelHost& host)
      : RendezvousChannel(host, /*one_way=*/false), leads_(host.dialled()) {}

  void abort(const Error& reason) override {
    RendezvousChannel::abort(reason);
    for (const Job& job : std::exchange(unordered_, {})) job.done(reason);
  }

 private:
  enum class Word : std::uint8_t { kCommit = 4, kOrder = 5 };

  // Setting up a link.

  void create(NcclLink& link) override {
    std::string interface;
    if (const Failure failure = attempt(ErrorKind::kOverloaded, [&] { interface = host_.job_interface(); }))
      return report_link(link, failure);
    link.deadline = engine_.start_timer(host_.config().connect_timeout, [this, &link] {
      report_link(link, PeerLost("NCCL did not connect within connect_timeout_s; check NCCL_SOCKET_IFNAME"));
    });
    const auto id = std::make_shared<ncclUniqueId>();
    const auto prepare = [this, id, device = link.own, interface] {
      check_environment();
      bind_sockets_to(interface);
      driver().with_device(device, [&] { *id = leads_ ? nccl::unique_id() : ncclUniqueId{}; });
    };
    set_up(link, prepare, [this, &link, id] { send_address(link, bytes_of(link.unique_id = *id)); });
  }

  void connect(NcclLink& link, WireReader address) override {
    link.communicator = std::make_shared<nccl::Communicator>(link.own, leads_);
    const auto join = [this, communicator = link.communicator,
                       id = leads_ ? link.unique_id : address.get<ncclUniqueId>()] {
      communicator->join(driver(), id);
    };
    set_up(link, join, [this, &link] {
      engine_.watch([communicator = link.communicator] { return communicator->poll(); },
                    [this, self = keep_alive(), &link](const Failure& failure) {
                      engine_.cancel_timer(link.deadline);
                      if (!failure) return report_link(link, std::nullopt);
                      after_polling([this, &link, failure] { report_link(link, failure); });
                    });
    });
  }

  /// The jobs end only once the abort has made the device let go of their memory.
  void on_link_changed(NcclLink& link) override {
    if (!link.failure) return;
    engine_.cancel_timer(link.deadline);
    if (!link.communicator) return;
    run_blocking(
        engine_, [communicator = link.communicator] { communicator->abort(); },
        [self = keep_alive(), &link](const Failure& /*failure*/) {
          for (const Job& job : std::exchange(link.jobs, {})) job.done(link.failure);
        });
  }

  // Agreeing on the order.

  void on_recv(NcclTransfer& transfer) override {
    transfer.needs_peer = true;
    transfer.chunks = cut_into_chunks(transfer.ranges(), SIZE_MAX);
    say_go(transfer);
  }

  void on_go(NcclTransfer& transfer) override {
    tell(own_message().put(Word::kCommit).put(transfer.id()));
    // Holds the result back until this end's kernel is seen to have ended, since the receiver may then close.
    transfer.needs_peer = true;
    Job job{transfer.id(), transfer.link, Operation::kSend, cut_into_chunks(transfer.ranges(), SIZE_MAX),
            begin_copy(transfer, [this, &transfer] { succeed(transfer); })};
    leads_ ? enqueue(std::move(job)) : unordered_.push_back(std::move(job));
  }

  void on_message(WireReader& message) override {
    const auto word = message.get<Word>();
    const auto id = message.get<TransferId>();
    if (word == Word::kCommit) return on_commit(*receives_.at(id));
    if (word != Word::kOrder || unordered_.empty() || unordered_.front().id != id)
      throw InvalidMessage("it orders a transfer out of turn");
    enqueue(std::move(unordered_.front()));
    unordered_.pop_front();
  }

  void on_commit(NcclTransfer& transfer) {
    if (transfer.chunks.empty()) throw InvalidMessage("it commits to a transfer that was not asked for");
    if (leads_) tell(own_message().put(Word::kOrder).put(transfer.id()));
    // The sender's kernel needs a counterpart even if the receive has been stopped.
    enqueue({transfer.id(), transfer.link, transfer.live() ? Operation::kReceive : Operation::kDrop,
             std::exchange(transfer.chunks, {}),
             transfer.live() ? begin_copy(transfer, [this, &transfer] { succeed(transfer); })
                             : Completion([](const Failure& /*failure*/) {})});
  }

  // Running.

  void enqueue(Job job) {
    NcclLink& link = *job.link;
    link.jobs.push_back(std::move(job));
    if (link.jobs.size() == 1) launch(link);
  }

  void launch(NcclLink& link) {
    Job& job = link.jobs.front();
    std::size_t bytes = 0;
    for (const Chunk& chunk : job.chunks) {
      for (const iovec& piece : chunk) bytes += piece.iov_len;
    }
    // Allows for a link as slow as 10 MB/s.
    const auto limit = host_.config().connect_timeout + std::chrono::microseconds(bytes / 10);
    link.deadline = engine_.start_timer(limit, [this] {
      host_.fail(PeerLost(
          "an NCCL transfer is stuck; communicators that share a device may be waiting for each other"));
    });
    auto start = [communicator = link.communicator, operation = job.operation,
                  chunks = std::move(job.chunks)] {
      communicator->transfer(operation, chunks);
      return [communicator] { return communicator->poll(); };
    };
    engine_.watch(start_then_watch(std::move(start)),
                  [this, self = keep_alive(), &link](const Failure& failure) {
                    if (link.failure) return;
                    if (failure) return after_polling([this, failure] { host_.fail(*failure); });
                    engine_.cancel_timer(link.deadline);
                    link.jobs.front().done(std::nullopt);
                    link.jobs.pop_front();
                    if (!link.jobs.empty()) launch(link);
                  });
  }

  void on_ended(NcclTransfer& transfer) override {
    if (!transfer.sending || !transfer.failure() || !transfer.copying()) return;
    if_still_copying(transfer, kGrace, [this] {
      host_.fail(PeerLost("an NCCL transfer outlasted its time-out, so its communicator was aborted"));
    });
  }

  const bool leads_;
  /// Sends that wait for the leader to give them their position in the order of launches.
  std::list<Job> unordered_;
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
