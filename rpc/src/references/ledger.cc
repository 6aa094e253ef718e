#include "references/ledger.h"

#include <algorithm>

// A manifest is a stamp, the manifest's number, and an entry for each reference.

namespace tensorway::rpc::detail {
namespace {

using State = Record::State;
using tensorway::detail::make_pooled;

/// A frame is sent without delay once this many notes are waiting.
constexpr std::size_t kFullBatch = 512;

Error value_gone() {
  return PeerLost(
      "peer lost: the owner no longer has the value, because it has restarted, or has given up the worker "
      "that passed the reference on, or never got the call that was to create it");
}

}  // namespace

struct Ledger::Entry {
  enum class Kind : std::uint32_t { kConfirmed, kCreates, kUnconfirmed, kLost };

  ReferenceId id;
  WorkerId owner = 0;
  Kind kind = Kind::kLost;
};

std::size_t Ledger::manifest_size(std::size_t references) {
  return sizeof(TermStamp) + sizeof(std::uint64_t) + references * sizeof(Entry);
}

Ledger::PeerState& Ledger::peer_state(WorkerId peer) {
  const auto found = peers_.find(peer);
  if (found != peers_.end()) return found->second;
  return peers_.emplace(peer, PeerState{ReliableNoteQueue(nonce_ / 2 + 1)}).first->second;
}

void Ledger::queue_note(WorkerId peer, const Note& note, bool urgent) {
  ReliableNoteQueue& queue = notes(peer);
  queue.add(note);
  due_.insert(peer);
  if (urgent || queue.unsent() == kFullBatch) events_.urgent.push_back(peer);
}

RecordPtr Ledger::add(const ReferenceId& id, WorkerId owner, State state) {
  auto record = make_pooled<Record>();
  record->id = id;
  record->owner = owner;
  record->owned = owner == self_;
  // Zero means no fork.
  if (!record->owned) record->fork = (next_number_ = std::max<std::uint64_t>(next_number_, 1))++;
  record->state = state;
  bump_version(*record);
  if (state != State::kLost) records_.emplace(id, record);
  return record;
}

RecordPtr Ledger::find(const ReferenceId& id) const {
  const auto found = records_.find(id);
  return found == records_.end() ? nullptr : found->second;
}

RecordPtr Ledger::own() {
  RecordPtr record = reserve(self_);
  record->state = State::kConfirmed;
  return record;
}

RecordPtr Ledger::reserve(WorkerId owner, bool actor) {
  const ReferenceId id{self_, static_cast<std::uint32_t>(nonce_ >> 32) << 1 | (actor ? 1U : 0U),
                       next_number_++};
  RecordPtr record = add(id, owner, State::kReserved);
  record->holds = 1;
  return record;
}

void Ledger::drop(const RecordPtr& record) {
  --record->holds;
  bump_version(*record);
  free_if_unused(record);
}

void Ledger::free_if_unused(const RecordPtr& record) {
  if (record->holds > 0 || !record->users.empty() || record->state == State::kLost) return;
  if (record->owned) {
    events_.ended.push_back(record);
  } else if (record->state == State::kConfirmed) {
    queue_note(record->owner, {NoteKind::kUserDelete, record->id}, false);
  }
  records_.erase(record->id);
}

void Ledger::add_user(Record& record, WorkerId user) {
  if (user != self_ && std::ranges::count(record.users, user) == 0) record.users.push_back(user);
  bump_version(record);
}

ManifestId Ledger::send(WorkerId to, std::span<const RecordPtr> records, WireWriter& manifest) {
  for (const RecordPtr& record : records) {
    if (record->state == State::kReserved && record->owner != to)
      throw InvalidArgument("a reserved reference must be sent to its owner before any other worker");
  }
  PeerState& peer = peer_state(to);
  Vector<IncomingManifest::Item>& held = peer.sent[++peer.last_manifest];
  manifest.put(peer.notes.stamp()).put(peer.last_manifest);
  for (const RecordPtr& record : records) {
    Entry entry{record->id, record->owner, Entry::Kind::kLost};
    if (record->state == State::kConfirmed) entry.kind = Entry::Kind::kConfirmed;
    if (record->state == State::kCreating) entry.kind = Entry::Kind::kUnconfirmed;
    if (record->state == State::kReserved) {
      entry.kind = Entry::Kind::kCreates;
      record->state = State::kCreating;
    }
    manifest.put(entry);
    ++record->holds;
    bump_version(*record);
    held.push_back({record, entry.kind == Entry::Kind::kCreates});
  }
  return {peer.notes.stamp().from, peer.last_manifest};
}

void Ledger::withdraw(WorkerId to, ManifestId manifest_id) {
  const PeerState& peer = peer_state(to);
  if (manifest_id.term == peer.notes.stamp().from && peer.sent.contains(manifest_id.number))
    queue_note(to, {NoteKind::kWithdraw, {}, manifest_id.number}, false);
}

void Ledger::withdraw_all(WorkerId to) {
  for (const auto& [manifest_id, held] : peer_state(to).sent)
    queue_note(to, {NoteKind::kWithdraw, {}, manifest_id}, false);
}

void Ledger::refused(WorkerId to, const RecordPtr& record, const Error& reason) {
  if (record->state == State::kReserved && record->owner == to) settle(record, reason);
}

void Ledger::accepted(WorkerId by, ManifestId manifest_id) {
  PeerState& peer = peer_state(by);
  const auto found = peer.sent.find(manifest_id.number);
  if (manifest_id.term != peer.notes.stamp().from || found == peer.sent.end()) return;
  bool owns_one = false;
  for (const IncomingManifest::Item& item : found->second) {
    if (item.creates && item.record->state == State::kCreating) settle(item.record, std::nullopt);
    owns_one |= item.record->owned;
  }
  // If this worker owns one of the values, the child's fork request may still be on its way. Only the child
  // accept is sure to come after that, so wait for it.
  if (!owns_one) release(by, manifest_id.number, std::nullopt);
}

void Ledger::release(WorkerId peer, std::uint64_t manifest_id, const Failure& failure) {
  const auto node = peer_state(peer).sent.extract(manifest_id);
  if (node.empty()) return;
  for (const IncomingManifest::Item& item : node.mapped()) {
    if (item.creates && item.record->state == State::kCreating) settle(item.record, failure);
    drop(item.record);
  }
}

bool Ledger::accept_stamp(WorkerId peer, const TermStamp& stamp) {
  ReliableNoteQueue& queue = notes(peer);
  ReliableNoteQueue::StampCheck check = queue.check_stamp(stamp);
  while (check == ReliableNoteQueue::StampCheck::kEnded) {
    on_peer_lost(
        peer, PeerLost("peer lost: the owner of the reference has restarted, or had given this worker up"));
    check = queue.check_stamp(stamp);
  }
  if (check == ReliableNoteQueue::StampCheck::kStale) due_.insert(peer);
  return check == ReliableNoteQueue::StampCheck::kCurrent;
}

std::shared_ptr<IncomingManifest> Ledger::receive(WorkerId from, Bytes manifest) {
  WireReader reader(manifest);
  const auto stamp = reader.get<TermStamp>();
  const auto manifest_id = reader.get<std::uint64_t>();
  Vector<Entry> entries;
  while (!reader.rest().empty()) {
    const Entry& entry = entries.emplace_back(reader.get<Entry>());
    const bool by_creator = entry.kind == Entry::Kind::kCreates || entry.kind == Entry::Kind::kUnconfirmed;
    if (entry.kind > Entry::Kind::kLost || (by_creator && entry.id.creator != from) ||
        (entry.kind == Entry::Kind::kCreates && entry.owner != self_)) {
      throw InvalidMessage("a message has a malformed reference");
    }
  }
  if (!accept_stamp(from, stamp) || !notes(from).mark_seen(manifest_id)) return nullptr;

  auto incoming_manifest = make_pooled<IncomingManifest>();
  incoming_manifest->from = from;
  incoming_manifest->manifest_id = {notes(from).stamp().from, manifest_id};
  for (const Entry& entry : entries) {
    RecordPtr record = record_for(from, entry);
    // One hold is the caller's, and one lasts until the manifest is settled.
    record->holds += 2;
    bump_version(*record);
    if (entry.kind == Entry::Kind::kCreates && record->owned) {
      add_user(*record, from);
      if (!record->settled()) settle(record, std::nullopt);
    }
    incoming_manifest->items.push_back({std::move(record), entry.kind == Entry::Kind::kCreates});
  }
  for (const IncomingManifest::Item& item : incoming_manifest->items) {
    if (item.record->settled()) continue;
    item.record->waiting_manifests.push_back(incoming_manifest);
    ++incoming_manifest->unsettled;
  }
  if (incoming_manifest->unsettled == 0) finish(incoming_manifest);
  return incoming_manifest;
}

RecordPtr Ledger::record_for(WorkerId from, const Entry& entry) {
  if (RecordPtr known = find(entry.id)) return known;
  if (entry.kind == Entry::Kind::kCreates) return add(entry.id, self_, State::kConfirmed);
  const bool early = entry.kind == Entry::Kind::kUnconfirmed;
  if (entry.kind == Entry::Kind::kLost || (entry.owner == self_ && !early)) {
    RecordPtr lost = add(entry.id, entry.owner, State::kLost);
    lost->failure = value_gone();
    return lost;
  }
  if (entry.owner == from && !early) {
    // The owner holds it until our child accept, which comes after this.
    queue_note(from, {NoteKind::kForkRequest, entry.id}, false);
    return add(entry.id, from, State::kConfirmed);
  }
  RecordPtr record = add(entry.id, entry.owner, State::kRequested);
  record->may_be_early = early;
  record->owned ? on_unknown(record) : request_fork(*record);
  return record;
}

void Ledger::request_fork(Record& record) {
  record.state = State::kRequested;
  queue_note(record.owner, {NoteKind::kForkRequest, record.id, record.fork}, true);
}

void Ledger::on_unknown(const RecordPtr& record) {
  if (!std::exchange(record->may_be_early, false)) return settle(record, value_gone());
  record->state = State::kAwaitingCreator;
  queue_note(record->id.creator, {NoteKind::kAwaitCreation, record->id}, true);
}

void Ledger::on_creation_ended(const RecordPtr& record) {
  record->owned ? settle(record, value_gone()) : request_fork(*record);
}

void Ledger::settle(const RecordPtr& record, const Failure& failure) {
  record->state = failure ? State::kLost : State::kConfirmed;
  record->failure = failure;
  if (failure) {
    events_.ended.push_back(record);
    records_.erase(record->id);
  }
  for (const WorkerId waiter : std::exchange(record->creation_waiters, {}))
    queue_note(waiter, {NoteKind::kCreationEnded, record->id}, true);
  for (const std::shared_ptr<IncomingManifest>& incoming_manifest :
       std::exchange(record->waiting_manifests, {})) {
    if (--incoming_manifest->unsettled > 0) continue;
    events_.settled.push_back(incoming_manifest);
    finish(incoming_manifest);
  }
}

void Ledger::finish(const std::shared_ptr<IncomingManifest>& incoming_manifest) {
  if (incoming_manifest->manifest_id.term == notes(incoming_manifest->from).stamp().from)
    queue_note(incoming_manifest->from, {NoteKind::kChildAccept, {}, incoming_manifest->manifest_id.number},
               false);
  for (const IncomingManifest::Item& item : incoming_manifest->items) drop(item.record);
}

void Ledger::on_frame(WorkerId from, Bytes frame) {
  WireReader reader(frame);
  if (!accept_stamp(from, reader.get<TermStamp>())) return;
  for (const Note& note : notes(from).read_frame(reader)) on_note(from, note);
  if (notes(from).has_frame()) due_.insert(from);
}

void Ledger::on_note(WorkerId from, const Note& note) {
  const RecordPtr record = find(note.id);
  const auto is = [&](State state) { return record && record->state == state; };
  switch (note.kind) {
    case NoteKind::kForkRequest: {
      const bool known = is(State::kConfirmed) && record->owned;
      if (known) add_user(*record, from);
      if (note.number != 0)
        queue_note(from, {known ? NoteKind::kUserAccept : NoteKind::kUnknown, note.id, note.number}, true);
      return;
    }
    case NoteKind::kUserAccept:
    case NoteKind::kUnknown:
      if (!is(State::kRequested) || record->fork != note.number) return;
      return note.kind == NoteKind::kUnknown ? on_unknown(record) : settle(record, std::nullopt);
    case NoteKind::kUserDelete:
      if (!record || std::erase(record->users, from) == 0) return;
      bump_version(*record);
      return free_if_unused(record);
    case NoteKind::kChildAccept:
      return release(from, note.number, std::nullopt);
    case NoteKind::kWithdraw:
      if (notes(from).mark_seen(note.number))
        queue_note(from, {NoteKind::kNeverReceived, {}, note.number}, false);
      return;
    case NoteKind::kNeverReceived:
      return release(from, note.number, value_gone());
    case NoteKind::kAwaitCreation:
      return is(State::kCreating) ? record->creation_waiters.push_back(from)
                                  : queue_note(from, {NoteKind::kCreationEnded, note.id}, true);
    case NoteKind::kCreationEnded:
      if (is(State::kAwaitingCreator)) on_creation_ended(record);
      return;
  }
  throw InvalidMessage("it sends an unknown note about a reference");
}

void Ledger::on_peer_lost(WorkerId peer, const Error& reason) {
  const auto found = peers_.find(peer);
  if (found == peers_.end()) return;
  PeerState& lost = found->second;
  // Do this before the queue restarts, so that the notes that it causes are dropped with the old term.
  for (const RecordPtr& record : records()) {
    if (std::erase(record->users, peer) != 0) bump_version(*record);
    std::erase(record->creation_waiters, peer);
    if (record->owner == peer && record->state != State::kReserved &&
        !(record->owned && record->state == State::kConfirmed) && record->state != State::kLost) {
      settle(record, reason);
    }
  }
  while (!lost.sent.empty()) release(peer, lost.sent.begin()->first, reason);
  for (const RecordPtr& record : records()) {
    if (record->state == State::kAwaitingCreator && record->id.creator == peer) on_creation_ended(record);
    if (record->owned && find(record->id) == record) free_if_unused(record);
  }
  lost.notes.restart();
  lost.last_manifest = 0;
}

bool Ledger::retry() {
  bool waiting = false;
  for (auto& [id, peer] : peers_) {
    peer.notes.retry();
    if (peer.notes.has_frame()) due_.insert(id);
    waiting |= peer.notes.awaits_ack();
  }
  return waiting;
}

std::vector<RecordPtr> Ledger::records() const {
  std::vector<RecordPtr> all;
  all.reserve(records_.size());
  for (const auto& [id, record] : records_) all.push_back(record);
  return all;
}

std::vector<WorkerId> Ledger::peers() const {
  std::vector<WorkerId> all;
  for (const auto& [id, peer] : peers_) all.push_back(id);
  return all;
}

bool Ledger::in_transit() const {
  return std::ranges::any_of(peers_, [](const auto& entry) {
    return !entry.second.sent.empty() || entry.second.notes.unsent() > 0;
  });
}

}  // namespace tensorway::rpc::detail
