#pragma once

#include <deque>
#include <set>

#include "tensorway/backend/wire.h"
#include "tensorway/rpc/message.h"

namespace tensorway::rpc::detail {

/// The messages of the reference protocol, called notes. The values travel on the wire. "Owner" and "user"
/// are those of the note's value; "parent" and "child" are the sender and receiver of a message with
/// references.
enum class NoteKind : std::uint64_t {
  /// User to owner: add me to the value's users. `number` is the fork, or zero if no answer is wanted.
  kForkRequest = static_cast<std::uint64_t>(MessageType::RREF_FORK_REQUEST),
  kUserAccept = static_cast<std::uint64_t>(MessageType::RREF_USER_ACCEPT),
  kUserDelete = static_cast<std::uint64_t>(MessageType::RREF_USER_DELETE),
  /// Child to parent: the references of manifest `number` are settled, so you need not hold them any more.
  kChildAccept = static_cast<std::uint64_t>(MessageType::RREF_CHILD_ACCEPT),
  /// Owner to user: there is no such value, or not yet.
  kUnknown = 1,
  /// To a value's creator, who answers once the owner has it or never will.
  kAwaitCreation = 2,
  kCreationEnded = 3,
  /// Parent to child: refuse manifest `number`, unless it has arrived.
  kWithdraw = 4,
  kNeverReceived = 5,
};

struct Note {
  NoteKind kind = NoteKind::kUnknown;
  ReferenceId id{};
  std::uint64_t number = 0;
};

/// Says which term a frame or manifest belongs to. A term is one period of contact between two workers. Each
/// end numbers its own terms, and starts the next when it gives the other up. Zero stands for none.
struct TermStamp {
  std::uint64_t from = 0;
  std::uint64_t to = 0;
  /// The last of the receiver's terms that the sender has given up.
  std::uint64_t ended = 0;
};

/// The notes between this worker and one other. Within a term each takes effect once and in order, however
/// its frames are lost, repeated or reordered. Does no I/O.
class ReliableNoteQueue {
 public:
  enum class StampCheck {
    kCurrent,
    kStale,
    /// The other end has given this one up: `restart`, and ask again.
    kEnded,
  };

  /// Terms count up from `first_term`, which is random so that a restarted worker's are its own.
  explicit ReliableNoteQueue(std::uint64_t first_term) : stamp_{.from = first_term} {}

  [[nodiscard]] const TermStamp& stamp() const { return stamp_; }
  StampCheck check_stamp(const TermStamp& theirs);
  /// Forgets all notes, and starts the next term.
  void restart();

  void add(const Note& note) { notes_.push_back(note); }
  /// Makes the next frame go out even without notes, for the sake of its stamp or its acknowledgement.
  void force_frame() { frame_forced_ = true; }

  [[nodiscard]] std::size_t unsent() const { return notes_.size() - sent_; }
  [[nodiscard]] bool has_frame() const { return frame_forced_ || unsent() > 0; }
  [[nodiscard]] bool awaits_ack() const { return !notes_.empty(); }
  WireWriter take_frame();
  /// Marks all unacknowledged notes as unsent, unless an acknowledgement has come since the last call.
  void retry();

  /// Reads the rest of a frame whose stamp is current, and returns the notes that are new. Throws
  /// `InvalidMessage`.
  std::vector<Note> read_frame(WireReader frame);

  /// Notes the number of one of the peer's manifests, which count from 1. Returns false if it was seen
  /// before.
  bool mark_seen(std::uint64_t manifest_id);

 private:
  TermStamp stamp_;
  /// The unacknowledged notes. `acked_` notes came before them, and the first `sent_` of them have been sent.
  std::deque<Note> notes_;
  std::uint64_t acked_ = 0;
  std::size_t sent_ = 0;
  std::uint64_t received_ = 0;
  bool frame_forced_ = false;
  bool acked_since_retry_ = true;

  /// All manifests up to `seen_through_` have been seen. Each one either arrives or is withdrawn, so the set
  /// of later ones stays small.
  std::uint64_t seen_through_ = 0;
  std::set<std::uint64_t> seen_later_;
};

}  // namespace tensorway::rpc::detail
