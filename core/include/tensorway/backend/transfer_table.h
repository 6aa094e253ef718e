#pragma once

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <utility>

#include "tensorway/backend/channel.h"

namespace tensorway {

/// One end of a transfer. It keeps the rule that protects users' memory: the completion is called once, when
/// the transfer has ended and no copy is under way, and no copy begins after the end. A channel derives from
/// it to add its protocol's state. Owned by the progress lock.
class TransferState {
 public:
  [[nodiscard]] TransferId id() const { return id_; }
  /// Empty before `TransferTable::add` and after the completion.
  [[nodiscard]] Ranges ranges() const { return ranges_; }
  /// True until the end.
  [[nodiscard]] bool live() const { return !ended_; }
  [[nodiscard]] bool copying() const { return copies_ > 0; }
  [[nodiscard]] const Failure& failure() const { return failure_; }

  /// Counts work that touches the ranges outside the lock: a thread's, a device's or a network card's. Only
  /// while the transfer is `live`.
  void begin_copy() {
    if (ended_) throw std::logic_error("a channel began a copy after the end of its transfer");
    ++copies_;
  }

  /// A copy that failed ends the transfer.
  void end_copy(const Failure& failure = {}) {
    --copies_;
    failure ? end(failure) : complete_if_safe();
  }

  /// Repeatable. The completion gets the first failure that comes before it, even one that follows a success.
  void end(const Failure& outcome) {
    ended_ = true;
    if (!failure_) failure_ = outcome;
    complete_if_safe();
  }

 private:
  template <typename>
  friend class TransferTable;

  void complete_if_safe() {
    if (!ended_ || copies_ > 0) return;
    ranges_ = {};
    // On the stack, since the completion may destroy this object.
    if (const Completion done = std::move(done_)) done(Failure(failure_));
  }

  TransferId id_ = 0;
  Ranges ranges_;
  Completion done_;
  Failure failure_;
  std::size_t copies_ = 0;
  bool ended_ = false;
};

/// A channel's transfers of one direction. An entry may stay after its transfer has ended, for as long as the
/// peer may mention it, and cannot leave without ending. A copy under way holds a pointer to its entry, so it
/// can outlast `remove` and `abort`. `Entry` derives from `TransferState`. Does no I/O. Owned by the progress
/// lock.
template <typename Entry = TransferState>
class TransferTable {
 public:
  /// For `Channel::send` and `recv`. If the transfer has ended already, it completes at once.
  std::shared_ptr<Entry> add(TransferId id, Ranges ranges, Completion done) {
    std::shared_ptr<Entry> entry = find_or_add(id);
    entry->ranges_ = ranges;
    entry->done_ = std::move(done);
    entry->complete_if_safe();
    return entry;
  }

  /// For a transfer that the sender may mention before `recv`, or that is discarded.
  std::shared_ptr<Entry> find_or_add(TransferId id) {
    if (std::shared_ptr<Entry> known = find(id)) return known;
    auto entry = detail::make_pooled<Entry>();
    entry->id_ = id;
    aborted_ ? entry->end(aborted_) : void(entries_.emplace(id, entry));
    return entry;
  }

  /// Null if there is none.
  [[nodiscard]] std::shared_ptr<Entry> find(TransferId id) const {
    const auto found = entries_.find(id);
    return found == entries_.end() ? nullptr : found->second;
  }

  /// For an id in a message of the peer's. Throws `InvalidMessage` if there is none.
  [[nodiscard]] std::shared_ptr<Entry> at(TransferId id) const {
    if (std::shared_ptr<Entry> entry = find(id)) return entry;
    throw InvalidMessage("it mentions a transfer that is not under way");
  }

  /// Ends a transfer and keeps its entry, as `revoke` and `stop_receiving` do. Ignores an unknown id.
  void end(TransferId id, const Failure& outcome) {
    if (const std::shared_ptr<Entry> entry = find(id)) entry->end(outcome);
  }

  /// Ends a transfer of which the peer will say no more, and drops its entry. Ignores an unknown id.
  void remove(TransferId id, const Failure& outcome = {}) {
    if (const auto node = entries_.extract(id); !node.empty()) node.mapped()->end(outcome);
  }

  /// Removes every transfer with `reason`, and any that is added later.
  void abort(const Error& reason) {
    aborted_ = reason;
    while (!entries_.empty()) remove(entries_.begin()->first, reason);
  }

  [[nodiscard]] bool aborted() const { return aborted_.has_value(); }
  [[nodiscard]] bool any_live() const {
    return std::ranges::any_of(entries_, [](const auto& entry) { return entry.second->live(); });
  }
  [[nodiscard]] const auto& entries() const { return entries_; }

 private:
  detail::Map<TransferId, std::shared_ptr<Entry>> entries_;
  Failure aborted_;
};

}  // namespace tensorway
