#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <mutex>
#include <vector>

#include "cursor.h"

namespace tensorway::channels {

/// Precedes each segment on a stripe. Segment `index` is the transfer's bytes from `index * kSegmentBytes`.
struct StripeHeader {
  static constexpr std::size_t kSegmentBytes = std::size_t{1} << 20;
  /// In place of an index: no bytes follow.
  static constexpr std::uint64_t kHeartbeat = UINT64_MAX;

  TransferId id = 0;
  std::uint64_t index = kHeartbeat;
};

/// One transfer as the stripes see it. Shared between them and the channel.
struct BulkJob {
  BulkJob(TransferId transfer, Ranges ranges) : id(transfer) {
    for (Cursor cursor(ranges); cursor.remaining() > 0;)
      cursor.take(StripeHeader::kSegmentBytes, SIZE_MAX, segments.emplace_back());
    limit = segments.size();
    arrived.resize(limit);
  }

  /// Whether a stripe may touch the memory, until it lowers `copiers`. One that knows of the withdrawal does
  /// not count itself at all, or the segments that follow could keep the count from ever being seen at 0.
  [[nodiscard]] bool try_begin_copy() {
    if (withdrawn) return false;
    ++copiers;
    if (!withdrawn) return true;
    --copiers;
    return false;
  }

  const TransferId id;
  /// The memory of each segment. Constant.
  std::vector<detail::Vector<iovec>> segments;

  /// A stripe raises `copiers` and then reads `withdrawn`; the channel sets `withdrawn` and then reads
  /// `copiers`. So once the channel has seen no copier, no stripe touches the memory again.
  std::atomic<int> copiers = 0;
  std::atomic<bool> withdrawn = false;

  // Owned by the mutex of `BulkJobs`. All count segments.
  /// How many travel: all, unless the sender revokes.
  std::size_t limit = 0;
  std::size_t claimed = 0;
  std::size_t copied = 0;
  std::vector<bool> arrived;
};

/// The work of one pipe's stripes, and what they report. Any thread may call it; its mutex is never held
/// during a copy.
class BulkJobs {
 public:
  struct Report {
    /// Transfers of either direction that may be finished.
    std::vector<TransferId> finished;
    Failure failure;
  };

  // For the channel.

  void add_send(std::shared_ptr<BulkJob> job) {
    const std::lock_guard lock(mutex_);
    turns_.push_back(std::move(job));
  }

  void add_receive(std::shared_ptr<BulkJob> job) {
    const std::lock_guard lock(mutex_);
    receives_.emplace(job->id, std::move(job));
  }

  void remove_receive(TransferId id) {
    const std::lock_guard lock(mutex_);
    receives_.erase(id);
  }

  /// Lowers the job's limit to `segments`, but not below what stripes have claimed.
  void truncate(BulkJob& job, std::size_t segments) {
    const std::lock_guard lock(mutex_);
    job.limit = std::clamp(segments, job.claimed, job.limit);
  }

  [[nodiscard]] bool finished(const BulkJob& job) {
    const std::lock_guard lock(mutex_);
    return job.copied >= job.limit;
  }

  Report take_report() {
    const std::lock_guard lock(mutex_);
    return std::exchange(report_, {});
  }

  // For the stripes.

  /// Takes the next segment to send and writes its header; the jobs take turns. Null if there is none.
  /// `retired` is read under the mutex, so a stripe never gets a job that was added after it was retired.
  std::shared_ptr<BulkJob> claim(StripeHeader& header, const std::atomic<bool>& retired) {
    const std::lock_guard lock(mutex_);
    while (!turns_.empty() && !retired) {
      std::shared_ptr<BulkJob> job = std::move(turns_.front());
      turns_.pop_front();
      if (job->claimed == job->limit) continue;
      header = {job->id, job->claimed++};
      return turns_.emplace_back(std::move(job));
    }
    return nullptr;
  }

  /// The job that an incoming segment belongs to.
  std::shared_ptr<BulkJob> admit(const StripeHeader& header) {
    const std::lock_guard lock(mutex_);
    const auto found = receives_.find(header.id);
    if (found == receives_.end()) throw InvalidMessage("it sends a segment that was not asked for");
    BulkJob& job = *found->second;
    if (header.index >= job.limit) throw InvalidMessage("it sends a segment beyond the end of its transfer");
    if (job.arrived[header.index]) throw InvalidMessage("it sends a segment twice");
    job.arrived[header.index] = true;
    return found->second;
  }

  /// Counts one segment as copied. Returns whether it was the last, so that there is something to report.
  bool count_copied(BulkJob& job) {
    const std::lock_guard lock(mutex_);
    if (++job.copied < job.limit) return false;
    report_.finished.push_back(job.id);
    return true;
  }

  void report_failure(const Error& failure) {
    const std::lock_guard lock(mutex_);
    if (!report_.failure) report_.failure = failure;
  }

 private:
  std::mutex mutex_;
  std::deque<std::shared_ptr<BulkJob>> turns_;
  std::map<TransferId, std::shared_ptr<BulkJob>> receives_;
  Report report_;
};

}  // namespace tensorway::channels
