#include "striped/cores.h"
#include "striped/stripe_set.h"
#include "tensorway/backend/transfer_table.h"
#include "tensorway/channels.h"

namespace tensorway::channels {
namespace {

/// Moves each transfer in segments over several connections at once. Called under the progress lock; the
/// stripes copy outside it.
///
/// The receiver says "go" once it has the memory, and nothing is sent before that. When the last segment has
/// left, the sender gives its verdict: "complete" or "revoked". The receiver answers "done" when it has both
/// the verdict and all segments that have left.
class StripedChannel final : public Channel {
 public:
  StripedChannel(ChannelHost& host, std::shared_ptr<IoThreadPool> pool, std::size_t stripes)
      : host_(host), stripes_(host, std::move(pool), stripes, jobs_, [this] { on_report(); }) {}

  void open() override { stripes_.open(); }
  void send(TransferId id, Ranges source, Completion done) override {
    sends_.add(id, source, std::move(done));
    fail_if_needed();
  }
  void discard(TransferId id) override { StripedMessage{Kind::kDone, id}.send(host_); }

  void recv(TransferId id, Ranges target, Completion done) override {
    jobs_->add_receive(start_job(*receives_.add(id, target, std::move(done))));
    StripedMessage{Kind::kGo, id}.send(host_);
    fail_if_needed();
  }

  void revoke(TransferId id) override {
    const std::shared_ptr<Transfer> transfer = sends_.find(id);
    if (!transfer) return;
    transfer->end(revoked());
    if (!transfer->job) return;
    jobs_->truncate(*transfer->job, 0);
    withdraw(transfer);
    advance_send(id);
  }

  bool stop_receiving(TransferId id) override {
    receives_.end(id, receive_stopped());
    // The entry may be gone while its completion still waits for `withdraw`.
    if (const std::shared_ptr<Transfer> transfer = receives_.find(id)) withdraw(transfer);
    return true;
  }

  void on_control(Bytes bytes) override {
    const auto message = WireReader(bytes).get<StripedMessage>();
    switch (message.kind) {
      case Kind::kGo:
        return on_go(*sends_.at(message.subject));
      case Kind::kComplete:
      case Kind::kRevoked:
        return on_verdict(receives_.at(message.subject), message);
      case Kind::kDone:
        return on_done(*sends_.at(message.subject));
      default:
        return stripes_.on_control(message);
    }
  }

  void abort(const Error& reason) override {
    stripes_.abort();
    for (TransferTable<Transfer>* table : {&sends_, &receives_}) {
      for (const auto& [id, transfer] : table->entries()) withdraw(transfer);
      table->abort(reason);
    }
  }

 private:
  using Kind = StripedMessage::Kind;

  struct Transfer : TransferState {
    /// Null before "go".
    std::shared_ptr<BulkJob> job;
    bool has_verdict = false;
  };

  /// The job counts as one copy, until `withdraw`. That of a send which was revoked before has no segments.
  std::shared_ptr<BulkJob> start_job(Transfer& transfer) {
    transfer.job = std::make_shared<BulkJob>(transfer.id(), transfer.ranges());
    if (transfer.live()) transfer.begin_copy();
    stripes_.begin_transfer();
    return transfer.job;
  }

  /// Takes the memory back from the stripes, which waits for at most one read or write of each. Repeatable.
  void withdraw(const std::shared_ptr<Transfer>& transfer) {
    if (!transfer->copying() || transfer->job->withdrawn.exchange(true)) return;
    if (transfer->job->copiers == 0) return transfer->end_copy();
    host_.engine().watch([job = transfer->job] { return job->copiers == 0; },
                         [transfer](const Failure& /*none*/) { transfer->end_copy(); });
  }

  void on_go(Transfer& transfer) {
    if (transfer.job) throw InvalidMessage("it asks for a transfer twice");
    jobs_->add_send(start_job(transfer));
    stripes_.wake();
    advance_send(transfer.id());
  }

  void on_verdict(const std::shared_ptr<Transfer>& transfer, const StripedMessage& verdict) {
    if (std::exchange(transfer->has_verdict, true)) throw InvalidMessage("it ends a transfer twice");
    if (verdict.kind == Kind::kRevoked) {
      transfer->end(revoked());
      withdraw(transfer);
      jobs_->truncate(*transfer->job, verdict.count);
    }
    advance_receive(transfer->id());
  }

  void on_done(const Transfer& transfer) {
    if (transfer.job && !transfer.has_verdict) throw InvalidMessage("it answers a transfer out of turn");
    if (transfer.job) stripes_.end_transfer();
    sends_.remove(transfer.id());
  }

  void on_report() {
    const BulkJobs::Report report = jobs_->take_report();
    for (const TransferId id : report.finished) {
      advance_send(id);
      advance_receive(id);
    }
    if (report.failure && report.failure->kind() != ErrorKind::kPeerLost) return host_.fail(*report.failure);
    if (!broken_) broken_ = report.failure;
    fail_if_needed();
  }

  /// A peer that has closed the pipe may still be delivering its last messages on the control connection. So
  /// a broken stripe ends the pipe only when a transfer needs the stripes.
  void fail_if_needed() {
    if (broken_ && (sends_.any_live() || receives_.any_live())) host_.fail(*broken_);
  }

  void advance_send(TransferId id) {
    const std::shared_ptr<Transfer> transfer = sends_.find(id);
    if (!transfer || !transfer->job || transfer->has_verdict || !jobs_->finished(*transfer->job)) return;
    transfer->has_verdict = true;
    StripedMessage{transfer->live() ? Kind::kComplete : Kind::kRevoked, id, transfer->job->limit}.send(host_);
    withdraw(transfer);
  }

  void advance_receive(TransferId id) {
    const std::shared_ptr<Transfer> transfer = receives_.find(id);
    if (!transfer || !transfer->has_verdict || !jobs_->finished(*transfer->job)) return;
    StripedMessage{Kind::kDone, id}.send(host_);
    jobs_->remove_receive(id);
    stripes_.end_transfer();
    withdraw(transfer);
    receives_.remove(id);
  }

  ChannelHost& host_;
  const std::shared_ptr<BulkJobs> jobs_ = std::make_shared<BulkJobs>();
  StripeSet stripes_;
  TransferTable<Transfer> sends_;
  TransferTable<Transfer> receives_;
  /// Why the first stripe broke.
  Failure broken_;
};

/// Each context has one of its own, sized from its settings and the cores.
class Striped final : public ChannelFactory {
 public:
  Striped(const Config& config, std::size_t cores) {
    // Half of the cores, so that the program keeps the rest.
    const std::size_t threads = config.io_threads > 0 ? config.io_threads : std::min(cores / 2, kMostThreads);
    stripes_ = config.stripes > 0 ? config.stripes : std::clamp<std::size_t>(threads, 2, kMostStripes);
    pool_ = std::make_shared<IoThreadPool>(config.io_threads > 0 ? threads : std::max(threads, stripes_));
    worthwhile_ = cores >= kFewestCores || config.stripes > 0 || config.io_threads > 0 ||
                  std::ranges::count(config.channels, defers_to().channel) == 0;
  }

  [[nodiscard]] std::string_view name() const override { return "striped"; }
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }
  [[nodiscard]] Deference defers_to() const override { return {"basic", std::size_t{4} << 20}; }
  [[nodiscard]] Failure diagnose(const Config& /*config*/) const override { return std::nullopt; }
  [[nodiscard]] bool worthwhile() const override { return worthwhile_; }

  [[nodiscard]] std::shared_ptr<const ChannelFactory> configured(const Config& config) const override {
    return std::make_shared<Striped>(config, usable_cores());
  }

  [[nodiscard]] std::shared_ptr<Channel> create(ChannelHost& host) const override {
    return std::make_shared<StripedChannel>(host, pool_, stripes_);
  }

 private:
  // Bounds on what is chosen by default.
  static constexpr std::size_t kFewestCores = 4;
  static constexpr std::size_t kMostStripes = 8;
  static constexpr std::size_t kMostThreads = 16;

  std::size_t stripes_ = 0;
  std::shared_ptr<IoThreadPool> pool_;
  bool worthwhile_ = false;
};

}  // namespace

std::shared_ptr<const ChannelFactory> striped() { return std::make_shared<Striped>(Config::defaults(), 1); }

}  // namespace tensorway::channels
