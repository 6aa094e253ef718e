#pragma once

#include "striped/stripe.h"

namespace tensorway::channels {

/// The I/O threads of one context. A thread starts with its first stripe, and ends with its last. Owned by
/// the progress lock.
class IoThreadPool {
 public:
  explicit IoThreadPool(std::size_t size) : threads_(size) {}

  /// The thread with the fewest stripes. Throws if that has to be started and cannot be.
  std::shared_ptr<IoThread> least_busy() {
    auto& slot = *std::ranges::min_element(threads_, {}, &std::weak_ptr<IoThread>::use_count);
    std::shared_ptr<IoThread> thread = slot.lock();
    if (!thread) slot = thread = std::make_shared<IoThread>();
    return thread;
  }

  /// The stripes of all pipes, and the number of them from which more would keep no further thread busy.
  [[nodiscard]] std::size_t stripes() const {
    std::size_t count = 0;
    for (const auto& thread : threads_) count += static_cast<std::size_t>(thread.use_count());
    return count;
  }
  [[nodiscard]] std::size_t enough_stripes() const { return 2 * threads_.size(); }

 private:
  std::vector<std::weak_ptr<IoThread>> threads_;
};

/// Every control message of the `striped` channel.
struct StripedMessage {
  enum class Kind : std::uint64_t {
    // About a transfer, whose id is `subject`.
    kGo = 1,
    kComplete = 2,
    /// `count` segments have left.
    kRevoked = 3,
    kDone = 4,
    // About the stripes.
    /// `subject` is the longest time between heartbeats in microseconds, and `count` the most stripes.
    kSettings = 5,
    kOpenStripe = 6,
    kCloseStripes = 7,
    kStripesClosed = 8,
    /// Answers `kOpenStripe` in place of an invitation.
    kNoStripe = 9,
    /// An I/O thread of this end is held up, so its stripes send no heartbeats.
    kLagging = 10,
  };

  Kind kind;
  std::uint64_t subject = 0;
  std::uint64_t count = 0;

  void send(ChannelHost& host) const { host.send_control(bytes_of(*this)); }
};

/// Opens, watches and closes the stripes of one pipe. Owned by the progress lock.
///
/// The dialling end leads. While transfers are under way it opens stripes one after the other, up to the
/// smaller of the two ends' limits. Once there has been none for a while it closes them all; no segment can
/// be in flight then, since none is sent before a "go" or after a "done".
class StripeSet {
 public:
  /// `on_report` is called when the stripes have added to the report of `jobs`.
  StripeSet(ChannelHost& host, std::shared_ptr<IoThreadPool> pool, std::size_t limit,
            std::shared_ptr<BulkJobs> jobs, Task on_report);

  /// Opens the first stripe, and with it the channel.
  void open();
  /// These bracket each transfer, from "go" to "done".
  void begin_transfer();
  void end_transfer() { --transfers_; }
  void wake();
  void on_control(const StripedMessage& message);
  /// The connections end only with this object, which is after the pipe's goodbye.
  void abort();

 private:
  void request_stripe();
  bool try_request_stripe();
  void grow();
  void add_stripe(std::unique_ptr<Connection> connection);
  void retire_stripes();
  void drop_retired_stripes();
  void keep_ticking();
  void tick();

  ChannelHost& host_;
  Engine& engine_;
  const std::shared_ptr<IoThreadPool> pool_;
  const std::shared_ptr<BulkJobs> jobs_;
  const Task on_report_;
  std::size_t limit_;
  std::chrono::microseconds tick_;
  Engine::TimerId timer_;

  std::vector<std::shared_ptr<Stripe>> stripes_;
  /// These go on beating until the peer has dropped its own, or it would take them for failed.
  std::vector<std::shared_ptr<Stripe>> retired_;
  /// Null while no stripe is open or opening.
  std::shared_ptr<Fd> doorbell_;
  std::unique_ptr<FdWatch> doorbell_watch_;

  bool channel_open_ = false;
  bool opening_ = false;
  /// The peer had no room for another stripe; cleared at the next tick.
  bool growth_paused_ = false;
  std::size_t transfers_ = 0;
  std::size_t idle_ticks_ = 0;
  /// Ticks for which transfers have waited without any stripe.
  std::size_t starved_ticks_ = 0;
};

}  // namespace tensorway::channels
