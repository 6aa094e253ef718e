#include "references/note_queue.h"

#include <algorithm>
#include <utility>

// A frame is a stamp, the count of notes received (the ack), the count sent before this frame, and its notes.

namespace tensorway::rpc::detail {
namespace {

constexpr std::size_t kNotesInFrame = 1024;

/// Terms of different incarnations lie far apart, and then the one that is heard of later is the later.
bool at_most(std::uint64_t term, std::uint64_t other) { return other - term < (std::uint64_t{1} << 32); }

}  // namespace

Correspondence::Verdict Correspondence::judge(const Stamp& theirs) {
  if (theirs.ended == stamp_.from) return Verdict::kEnded;
  const bool given_up = stamp_.ended != 0 && at_most(theirs.from, stamp_.ended);
  const bool other_term = stamp_.to != 0 && theirs.from != stamp_.to;
  if (!given_up && other_term && !at_most(theirs.from, stamp_.to)) return Verdict::kEnded;
  if (given_up || other_term || (theirs.to != 0 && theirs.to != stamp_.from)) {
    owed_ = true;
    return Verdict::kStale;
  }
  stamp_.to = theirs.from;
  return Verdict::kCurrent;
}

void Correspondence::restart() {
  const std::uint64_t ended = stamp_.to != 0 ? stamp_.to : stamp_.ended;
  *this = Correspondence(stamp_.from + 1);
  stamp_.ended = ended;
}

WireWriter Correspondence::take_frame() {
  WireWriter frame;
  frame.put(stamp_).put(received_).put(acked_ + sent_);
  for (std::size_t left = std::min(unsent(), kNotesInFrame); left > 0; --left) frame.put(notes_[sent_++]);
  owed_ = false;
  return frame;
}

void Correspondence::retry() {
  if (!std::exchange(advanced_, notes_.empty())) sent_ = 0;
}

std::vector<Note> Correspondence::read_frame(WireReader frame) {
  if (const auto ack = frame.get<std::uint64_t>(); ack > acked_) {
    const std::uint64_t count = ack - acked_;
    if (count > notes_.size()) throw InvalidMessage("it acknowledges notes that it was never sent");
    notes_.erase(notes_.begin(), notes_.begin() + static_cast<std::ptrdiff_t>(count));
    sent_ -= std::min<std::size_t>(sent_, count);
    acked_ = ack;
    advanced_ = true;
  }
  std::vector<Note> fresh;
  for (auto position = frame.get<std::uint64_t>(); !frame.rest().empty(); ++position) {
    const auto note = frame.get<Note>();
    owed_ = true;
    // After a gap, the sender starts again from there.
    if (position != received_) continue;
    fresh.push_back(note);
    ++received_;
  }
  return fresh;
}

bool Correspondence::first_sight(std::uint64_t ticket) {
  if (ticket != tickets_through_ + 1)
    return ticket > tickets_through_ && later_tickets_.insert(ticket).second;
  ++tickets_through_;
  while (later_tickets_.erase(tickets_through_ + 1) != 0) ++tickets_through_;
  return true;
}

}  // namespace tensorway::rpc::detail
