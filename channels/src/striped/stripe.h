#pragma once

#include "striped/io_thread.h"
#include "striped/jobs.h"

namespace tensorway::channels {

/// One connection of a `striped` channel. It sends the next segment of any job whenever it has room, and
/// copies incoming segments to their jobs. Its public methods need the progress lock.
///
/// An `IoThread` does the copying. Without one, as on a transport that has no descriptor to wait on, the
/// engine reports readiness and steps do the copying.
class Stripe final : public std::enable_shared_from_this<Stripe>, Connection::Observer {
 public:
  /// Signals the eventfd `doorbell` whenever it has added to the report of `jobs`.
  Stripe(Engine& engine, std::unique_ptr<Connection> connection, std::shared_ptr<BulkJobs> jobs,
         std::shared_ptr<Fd> doorbell)
      : engine_(engine),
        connection_(std::move(connection)),
        jobs_(std::move(jobs)),
        doorbell_(std::move(doorbell)) {}

  /// `thread` may be null.
  void start(std::shared_ptr<IoThread> thread);
  /// Has the stripe look for segments to send.
  void wake();
  /// Sends a heartbeat, and returns the number of calls since a byte last arrived.
  std::size_t beat();
  /// Whether bytes wait in the socket though none was read for two beats: the I/O thread is held up.
  [[nodiscard]] bool lagging() const;
  /// Restarts the count of `beat`.
  void excuse_silence() { silent_beats_ = 0; }
  /// From now on the stripe takes no segment to send, and its end is no failure.
  void retire() { retired_ = true; }
  /// Repeatable, and must come before the stripe is dropped. The peer sees the end only at the drop.
  void stop();

 private:
  /// The segment under way in one direction. Owned by whoever runs `advance`.
  struct Flow {
    StripeHeader header;
    /// Null for a heartbeat, and until an incoming header is complete.
    std::shared_ptr<BulkJob> job;
    /// The header, then the segment's memory; `rest` is the part that has yet to be copied.
    detail::Vector<iovec> pieces;
    std::span<iovec> rest;
    /// Replaces the memory of a job that is withdrawn.
    std::vector<std::byte> scratch;
  };

  void on_ready(Readiness ready) override;
  /// Copies up to one segment each way. These return whether another call may get further.
  bool advance();
  bool send_segment();
  bool receive_segment();
  bool copy(Flow& flow);
  static void lay_out(Flow& flow);
  void finish_segment(Flow& flow);

  Engine& engine_;
  const std::unique_ptr<Connection> connection_;
  const std::shared_ptr<BulkJobs> jobs_;
  const std::shared_ptr<Fd> doorbell_;
  std::atomic<bool> retired_ = false;
  std::atomic<bool> stopped_ = false;
  std::atomic<bool> heartbeat_due_ = false;
  std::atomic<std::size_t> silent_beats_ = 0;
  Flow out_;
  Flow in_;

  // Owned by the progress lock.
  std::shared_ptr<IoThread> thread_;
  bool in_step_ = false;
  bool woken_in_step_ = false;
};

}  // namespace tensorway::channels
