#include "common/rendezvous_channel.h"
#include "tensorway/backend/plugin.h"
#include "tensorway/backend/process.h"
#include "worker_poller.h"

namespace tensorway::ucx {
namespace {

/// Bytes that a receiver asks for at a time. A small transfer waits behind no more than this.
constexpr std::size_t kWindow = 4 * kSegmentBytes;
/// A link starts with a message each way, large enough to take the path that payloads will.
constexpr std::size_t kTrialBytes = std::size_t{128} << 10;
/// How long the pipe's own connection gets to tell why the peer's UCX has gone or stalls.
constexpr Clock::duration kGrace = std::chrono::seconds(2);

/// Each has a worker of its own, so a worker only ever meets one device.
struct UcxLink : channels::DeviceLink {
  /// Until it is connected. Then the poller has it.
  std::shared_ptr<Worker> worker;
  std::shared_ptr<WorkerPoller> poller;
  ucp_tag_t trial_tag = 0;
  int trials_passed = 0;
};

struct UcxTransfer : channels::RendezvousTransfer<UcxLink> {
  channels::Cursor cursor;
  /// Bytes that have yet to cross.
  std::size_t bytes_left = 0;
  bool holds_poller = false;
};

/// Once for the process, and only if somebody would see it.
std::string warning_to_log(const Config& config) {
  static std::atomic<bool> warned = false;
  return config.log > LogLevel::kWarning || warned.exchange(true) ? "" : rdma_warning();
}

/// Moves payloads as tagged UCP messages. Called under the progress lock; UCX runs outside it.
///
/// The receiver posts a receive for a segment and asks for it, taking its transfers in turn. So every message
/// has a place waiting for it, under a tag that only the two ends know.
class UcxChannel final : public channels::RendezvousChannel<UcxTransfer> {
 public:
  explicit UcxChannel(ChannelHost& host) : RendezvousChannel(host, /*one_way=*/false) { may_create_ = false; }

  void open() override {
    link_for({}, {}, /*sending=*/true).awaited = true;
    // The side connection only shows which network interface leads to the peer.
    host_.open_side({}, Transport::Load::kNone, [this](std::unique_ptr<Connection> side) {
      side_ = std::move(side);
      peer_url_ = side_->peer_address();
      side_->close();
      may_create_ = true;
      probe({}, {});
    });
  }

  void abort(const Error& reason) override {
    RendezvousChannel::abort(reason);
    engine_.cancel_timer(ending_);
  }

 private:
  // Setting up a link.

  void create(UcxLink& link) override {
    const auto made = std::make_shared<std::pair<std::shared_ptr<Worker>, std::string>>();
    const auto make = [this, made, url = peer_url_, config = host_.config(), device = link.own] {
      std::shared_ptr<ucp_context> context = context_towards(url, config);
      // First, so that a device that UCX cannot use is never touched.
      if (!device.is_cpu()) Worker::require_cuda(*context);
      *made = {std::make_shared<Worker>(context, device.is_cpu() ? nullptr : &driver(), device),
               warning_to_log(config)};
    };
    set_up(link, make, [this, &link, made] {
      if (!made->second.empty()) engine_.log(LogLevel::kWarning, "channel ucx: " + made->second);
      link.worker = std::move(made->first);
      link.trial_tag = next_tag_++;
      send_address(link, WireWriter().put(link.trial_tag).append(link.worker->address()).bytes());
    });
  }

  void connect(UcxLink& link, WireReader address) override {
    const auto peer_tag = address.get<ucp_tag_t>();
    if (address.rest().empty()) throw InvalidMessage("its UCX address is empty");
    const auto memory = std::make_shared<Buffer>();
    const auto dial = [this, worker = link.worker, peer = address.rest(), memory, device = link.own] {
      worker->connect(peer);
      if (!device.is_cpu())
        return void(*memory = driver().allocate(device, 2 * kTrialBytes, driver().copy_stream(device)));
      const auto bytes = std::make_shared<std::vector<std::byte>>(2 * kTrialBytes);
      *memory = {bytes->data(), bytes->size(), bytes};
    };
    set_up(link, dial, [this, &link, memory, peer_tag] {
      const Failure failure = attempt(ErrorKind::kPeerLost, [&] { start_trial(link, memory, peer_tag); });
      if (failure) report_link(link, failure);
    });
  }

  void start_trial(UcxLink& link, const std::shared_ptr<Buffer>& memory, ucp_tag_t peer_tag) {
    engine_.log(LogLevel::kInfo, "channel ucx reaches a peer over " + describe(link.worker->lanes()));
    // The poller calls back only until it is closed, at the latest by `abort`.
    link.poller = std::make_shared<WorkerPoller>(engine_, link.worker, host_.config().spin,
                                                 [this, &link] { on_broken(link); });
    link.worker.reset();
    link.poller->hold();
    for (const bool outgoing : {false, true}) {
      const Segment segment{{{memory->bytes().data() + (outgoing ? kTrialBytes : 0), kTrialBytes}},
                            kTrialBytes};
      link.poller->post({outgoing, outgoing ? peer_tag : link.trial_tag, segment,
                         [this, self = keep_alive(), &link, memory](bool whole) {
                           if (whole && ++link.trials_passed == 2) report_link(link, std::nullopt);
                         }});
    }
  }

  void on_link_changed(UcxLink& link) override {
    if (link.up()) {
      // Kept until now, when the peer is sure to have its end.
      engine_.dispose(std::move(side_));
      return link.poller->release();
    }
    if (link.poller) link.poller->close();
    if (link.worker)
      run_blocking(
          engine_, [worker = std::move(link.worker)]() mutable { worker.reset(); }, [](const Failure&) {});
  }

  /// A peer that has closed the pipe may still be delivering its last messages, so an idle link ends nothing.
  void on_broken(UcxLink& link) {
    if (!link.reported) return report_link(link, link.poller->failure());
    if (!link.up() || !link.poller->held() || ending_.serial != 0) return;
    ending_ = engine_.start_timer(kGrace, [this, &link] { host_.fail(*link.poller->failure()); });
  }

  // Moving the bytes.

  /// Keeps the link's poller busy until the transfer ends.
  void begin(UcxTransfer& transfer) {
    transfer.cursor = channels::Cursor(transfer.ranges());
    transfer.bytes_left = transfer.cursor.remaining();
    transfer.needs_peer = transfer.holds_poller = true;
    transfer.link->poller->hold();
    if (transfer.link->poller->failure()) on_broken(*transfer.link);
  }

  void on_recv(UcxTransfer& transfer) override {
    begin(transfer);
    turns_.push_back(receives_.at(transfer.id()));
    ask();
  }

  void ask() {
    while (window_used_ < kWindow && !turns_.empty()) {
      const std::shared_ptr<UcxTransfer> transfer = std::move(turns_.front());
      turns_.pop_front();
      if (!transfer->live() || transfer->link->poller->closed()) continue;
      post_segment(*transfer, next_tag_);
      tell(own_message().put(transfer->id()).put(next_tag_++));
      if (transfer->cursor.remaining() > 0) turns_.push_back(transfer);
    }
  }

  /// The receiver asks for a segment.
  void on_message(WireReader& message) override {
    const std::shared_ptr<UcxTransfer> transfer = sends_.at(message.get<TransferId>());
    const auto tag = message.get<ucp_tag_t>();
    if (transfer->live() && !transfer->holds_poller) begin(*transfer);
    if (transfer->link->poller->closed()) return;
    // An empty message is the one sure way to end the receive that waits for it.
    if (!transfer->live()) return transfer->link->poller->post({/*outgoing=*/true, tag});
    if (transfer->cursor.remaining() == 0) throw InvalidMessage("it asks for more than a transfer has");
    post_segment(*transfer, tag);
  }

  void post_segment(UcxTransfer& transfer, ucp_tag_t tag) {
    Segment segment = next_segment(transfer.cursor);
    // The clamp bounds the number of small segments, and lets a device have as many large ones as the host.
    const std::size_t charge = transfer.sending ? 0 : std::clamp(segment.size, kWindow / 64, kSegmentBytes);
    window_used_ += charge;
    auto crossed = [this, &transfer, size = segment.size, charge, done = begin_copy(transfer)](bool whole) {
      window_used_ -= charge;
      if (whole && (transfer.bytes_left -= size) == 0) succeed(transfer);
      // Only a sender that has timed out sends a short one. A link that broke is about to end the pipe.
      done(whole || transfer.link->poller->closed() ? Failure() : revoked());
      ask();
    };
    transfer.link->poller->post({transfer.sending, tag, std::move(segment), std::move(crossed)});
  }

  void on_ended(UcxTransfer& transfer) override {
    if (transfer.holds_poller) transfer.link->poller->release();
    if (transfer.sending && transfer.failure() && transfer.copying()) require_progress(transfer);
  }

  /// UCX gives a segment that is under way back only when it has crossed, or the connection has ended.
  void require_progress(UcxTransfer& transfer) {
    if_still_copying(transfer, kGrace, [this, &transfer, before = transfer.link->poller->progress()] {
      if (transfer.link->poller->progress() != before) return require_progress(transfer);
      host_.fail(
          PeerLost("it has stopped in the middle of a transfer that timed out, and UCX lets go of the "
                   "memory only when the connection ends"));
    });
  }

  std::shared_ptr<Connection> side_;
  std::string peer_url_;
  /// Receives that have more to ask for, in the order of their turns.
  detail::Deque<std::shared_ptr<UcxTransfer>> turns_;
  std::size_t window_used_ = 0;
  ucp_tag_t next_tag_ = WireReader(random_nonce()).get<ucp_tag_t>();
  /// Ends the pipe after a link has broken.
  Engine::TimerId ending_;
};

class Ucx final : public ChannelFactory {
 public:
  [[nodiscard]] std::string_view name() const override { return "ucx"; }
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }
  [[nodiscard]] bool carries(DeviceType /*source*/, DeviceType /*target*/) const override { return true; }

  [[nodiscard]] Failure diagnose(const Config& config) const override {
    return attempt(ErrorKind::kInvalidArgument,
                   [&] { const Worker trial(context_towards({}, config), nullptr, {}); });
  }

  [[nodiscard]] std::string warning(const Config& config) const override {
    std::string text;
    attempt(ErrorKind::kInvalidArgument, [&] {
      const std::shared_ptr<ucp_context> context = context_towards({}, config);
      text = rdma_warning();
    });
    return text;
  }

  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    return std::make_shared<UcxChannel>(host);
  }
};

}  // namespace
}  // namespace tensorway::ucx

const tensorway::Plugin* tensorway_plugin() {
  static const tensorway::Plugin plugin = [] {
    tensorway::ucx::configure_library();
    return tensorway::Plugin{.add_to = [](tensorway::Registry& registry) {
      registry.add(std::make_shared<tensorway::ucx::Ucx>());
    }};
  }();
  return &plugin;
}
