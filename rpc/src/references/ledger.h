#pragma once

#include <map>
#include <optional>
#include <unordered_map>

#include "references/note_queue.h"

// The lifetime protocol of remote references; docs/protocols.md explains why it is safe.
//
// An owner lists the workers that use a value, and frees it when none is left and nothing of its own holds
// it. A message lists its references in a manifest. The sender holds them until the receiver is on the
// owner's list:
//
// parent --message--> child --fork request--> owner --user accept--> child --child accept--> parent
//
// A reference is settled once the owner has confirmed it, or it is lost.

namespace tensorway::rpc::detail {

using tensorway::detail::Vector;

struct IncomingManifest;

/// What one worker knows of one value. The first four fields are constant.
struct Record {
  enum class State : std::uint8_t {
    kReserved,         ///< The owner has not been told of it.
    kCreating,         ///< The message that tells it is on its way.
    kRequested,        ///< A fork request is on its way.
    kAwaitingCreator,  ///< The owner does not know it, but the creating message may have been overtaken.
    kConfirmed,
    kLost,
  };

  ReferenceId id;
  WorkerId owner = 0;
  bool owned = false;
  std::uint64_t fork = 0;

  State state = State::kReserved;
  /// The creator passed the reference on before the owner had confirmed the value's creation.
  bool may_be_early = false;
  Failure failure{};
  /// Counts what keeps the record: handles, outgoing manifests, and incoming ones that are not settled.
  std::size_t holds = 0;
  /// On the owner: the other workers that use the value. There are rarely many.
  Vector<WorkerId> users{};
  /// Changes whenever a reference to the value may have been passed on. The cycle collector compares it.
  std::uint64_t version = 0;
  /// The manifests, and the workers that sent `kAwaitCreation`, that wait for the record to settle.
  Vector<std::shared_ptr<IncomingManifest>> waiting_manifests{};
  Vector<WorkerId> creation_waiters{};
  /// The `OwnedValue`. The ledger does not look at it.
  std::shared_ptr<void> owned_value{};

  [[nodiscard]] bool settled() const { return state >= State::kConfirmed; }
};

using RecordPtr = std::shared_ptr<Record>;

/// Identifies the manifest of one message.
struct ManifestId {
  std::uint64_t term = 0;
  std::uint64_t number = 0;
};

/// The references of one incoming message.
struct IncomingManifest {
  struct Item {
    RecordPtr record;
    /// This message creates the value.
    bool creates = false;
  };

  WorkerId from = 0;
  /// The term is the receiver's.
  ManifestId manifest_id{};
  Vector<Item> items{};
  std::size_t unsettled = 0;
  /// What to do once all items are settled. `ReferenceManager` calls it, not the ledger.
  Callback<void()> on_settled{};
};

/// One worker's side of the protocol. It has no I/O, clock, lock or callback: its caller carries the frames
/// and manifests, and calls `take_events` after each step.
class Ledger {
 public:
  struct Events {
    Vector<std::shared_ptr<IncomingManifest>> settled;
    /// Owned values that nothing refers to any more, and records that were lost.
    Vector<RecordPtr> ended;
    /// Peers that should get their next frame at once, because somebody waits for it.
    Vector<WorkerId> urgent;
  };

  /// The size in bytes of a manifest with that many references.
  static std::size_t manifest_size(std::size_t references);

  /// `nonce` is random.
  Ledger(WorkerId self, std::uint64_t nonce) : self_(self), nonce_(nonce) {}

  // These give a record with one hold.
  RecordPtr own();
  /// The first message that carries it must go to `owner`, and creates the value.
  RecordPtr reserve(WorkerId owner, bool actor = false);

  void drop(const RecordPtr& record);
  void bump_version(Record& record) { record.version = ++last_version_; }

  /// Writes the manifest that must go with the message. Throws `InvalidArgument`, before any change.
  ManifestId send(WorkerId to, std::span<const RecordPtr> records, WireWriter& manifest);
  /// For a message that may never arrive: asks the receiver to refuse its manifest, unless it has it already.
  void withdraw(WorkerId to, ManifestId manifest_id);
  void withdraw_all(WorkerId to);
  /// Call this for each reference of a message that was never sent. A reference that the message was to
  /// create is lost.
  void refused(WorkerId to, const RecordPtr& record, const Error& reason);
  /// Call this when something other than a note, such as a response, shows that a manifest's references are
  /// settled.
  void accepted(WorkerId by, ManifestId manifest_id);

  /// Each item has one hold for the caller. Null if the message must be refused, since its sender has
  /// withdrawn it or been given up. Throws `InvalidMessage`.
  std::shared_ptr<IncomingManifest> receive(WorkerId from, Bytes manifest);
  /// Throws `InvalidMessage`.
  void on_frame(WorkerId from, Bytes frame);

  /// Gives `peer` up: its uses end, and references to its values are lost. It learns so from the next frame.
  void on_peer_lost(WorkerId peer, const Error& reason);

  [[nodiscard]] bool has_events() const {
    return !events_.settled.empty() || !events_.ended.empty() || !events_.urgent.empty();
  }
  Events take_events() { return std::exchange(events_, {}); }
  /// The peers for which a frame has become due since the last call.
  std::set<WorkerId> take_due() { return std::exchange(due_, {}); }
  [[nodiscard]] bool has_due() const { return !due_.empty(); }
  ReliableNoteQueue& notes(WorkerId peer) { return peer_state(peer).notes; }
  /// Makes unacknowledged notes due again. Call it at intervals much longer than a round trip, for as long as
  /// it returns true.
  bool retry();

  [[nodiscard]] std::vector<RecordPtr> records() const;
  [[nodiscard]] std::vector<WorkerId> peers() const;
  /// Whether a reference is between two workers, as far as this one knows.
  [[nodiscard]] bool in_transit() const;

 private:
  struct PeerState {
    ReliableNoteQueue notes;
    std::uint64_t last_manifest = 0;
    /// By manifest number, the references that are held until the child accepts them.
    tensorway::detail::Map<std::uint64_t, Vector<IncomingManifest::Item>> sent{};
  };

  struct Hash {
    std::size_t operator()(const ReferenceId& id) const noexcept {
      return id.number + (std::uint64_t{id.incarnation} << 20);
    }
  };

  struct Entry;

  PeerState& peer_state(WorkerId peer);
  /// Returns false if the stamp is from an earlier term, so that its frame or manifest must be ignored.
  bool accept_stamp(WorkerId peer, const TermStamp& stamp);
  void queue_note(WorkerId peer, const Note& note, bool urgent);
  void on_note(WorkerId from, const Note& note);

  RecordPtr add(const ReferenceId& id, WorkerId owner, Record::State state);
  [[nodiscard]] RecordPtr find(const ReferenceId& id) const;
  RecordPtr record_for(WorkerId from, const Entry& entry);
  void add_user(Record& record, WorkerId user);
  void free_if_unused(const RecordPtr& record);

  void request_fork(Record& record);
  void on_unknown(const RecordPtr& record);
  void on_creation_ended(const RecordPtr& record);
  /// Marks the record as confirmed, or with `failure` as lost.
  void settle(const RecordPtr& record, const Failure& failure);
  void finish(const std::shared_ptr<IncomingManifest>& incoming_manifest);
  void release(WorkerId peer, std::uint64_t manifest_id, const Failure& failure);

  const WorkerId self_;
  const std::uint64_t nonce_;
  std::uint64_t next_number_ = 0;
  std::uint64_t last_version_ = 0;
  /// All records but the lost ones.
  std::unordered_map<ReferenceId, RecordPtr, Hash> records_;
  std::map<WorkerId, PeerState> peers_;
  std::set<WorkerId> due_;
  Events events_;
};

}  // namespace tensorway::rpc::detail
