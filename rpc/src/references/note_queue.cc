#include "references/note_queue.h"

#include <algorithm>
#include <utility>

// A frame is a stamp, the count of notes received (the ack), the count sent before this frame, and its notes.

namespace tensorway::rpc::detail {
namespace {

constexpr std::size_t kMaxNotesPerFrame = 1024;

/// Whether `term` is no later than `other`. The terms of different incarnations lie far apart, and then this
/// is false, so the one seen last counts as the later.
bool at_most(std::uint64_t term, std::uint64_t other) { return other - term < (std::uint64_t{1} << 32); }

}  // namespace

ReliableNoteQueue::StampCheck ReliableNoteQueue::check_stamp(const TermStamp& theirs) {
  if (theirs.ended == stamp_.from) return StampCheck::kEnded;
  const bool given_up = stamp_.ended != 0 && at_most(theirs.from, stamp_.ended);
  const bool other_term = stamp_.to != 0 && theirs.from != stamp_.to;
  if (!given_up && other_term && !at_most(theirs.from, stamp_.to)) return StampCheck::kEnded;
  if (given_up || other_term || (theirs.to != 0 && theirs.to != stamp_.from)) {
    frame_forced_ = true;
    return StampCheck::kStale;
  }
  stamp_.to = theirs.from;
  return StampCheck::kCurrent;
}

void ReliableNoteQueue::restart() {
  const std::uint64_t ended = stamp_.to != 0 ? stamp_.to : stamp_.ended;
  *this = ReliableNoteQueue(stamp_.from + 1);
  stamp_.ended = ended;
}

WireWriter ReliableNoteQueue::take_frame() {
  WireWriter frame;
  frame.put(stamp_).put(received_).put(acked_ + sent_);
  for (std::size_t left = std::min(unsent(), kMaxNotesPerFrame); left > 0; --left) frame.put(notes_[sent_++]);
  frame_forced_ = false;
  return frame;
}

void ReliableNoteQueue::retry() {
  if (!std::exchange(acked_since_retry_, notes_.empty())) sent_ = 0;
}

std::vector<Note> ReliableNoteQueue::read_frame(WireReader frame) {
  if (const auto ack = frame.get<std::uint64_t>(); ack > acked_) {
    const std::uint64_t count = ack - acked_;
    if (count > notes_.size()) throw InvalidMessage("it acknowledges notes that it was never sent");
    notes_.erase(notes_.begin(), notes_.begin() + static_cast<std::ptrdiff_t>(count));
    sent_ -= std::min<std::size_t>(sent_, count);
    acked_ = ack;
    acked_since_retry_ = true;
  }
  std::vector<Note> fresh;
  for (auto position = frame.get<std::uint64_t>(); !frame.rest().empty(); ++position) {
    const auto note = frame.get<Note>();
    frame_forced_ = true;
    // After a gap, the sender starts again from there.
    if (position != received_) continue;
    fresh.push_back(note);
    ++received_;
  }
  return fresh;
}

bool ReliableNoteQueue::mark_seen(std::uint64_t manifest_id) {
  if (manifest_id != seen_through_ + 1)
    return manifest_id > seen_through_ && seen_later_.insert(manifest_id).second;
  ++seen_through_;
  while (seen_later_.erase(seen_through_ + 1) != 0) ++seen_through_;
  return true;
}

}  // namespace tensorway::rpc::detail
