#include "references/ledger.h"

#include <algorithm>

// A manifest is a stamp, the ticket's number, and an entry for each reference.

namespace tensorway::rpc::detail {
namespace {

using State = Record::State;
using tensorway::detail::make_pooled;

/// More than this many notes are not kept back for company.
constexpr std::size_t kFullBatch = 512;

Error value_gone() {
  return PeerLost(
      "peer lost: the owner no longer has the value, because it has restarted, or has given up the worker "
      "that passed the reference on, or never got the call that was to create it");
}

}  // namespace

struct Ledger::Entry {
  enum class Kind : std::uint32_t { kConfirmed, kCreates, kEarly, kLost };

  ReferenceId id;
  WorkerId owner = 0;
  Kind kind = Kind::kLost;
};

std::size_t Ledger::manifest_size(std::size_t references) {
  return sizeof(Stamp) + sizeof(std::uint64_t) + references * sizeof(Entry);
}

Ledger::Contact& Ledger::contact(WorkerId peer) {
  const auto found = contacts_.find(peer);
  if (found != contacts_.end()) return found->second;
  return contacts_.emplace(peer, Contact{Correspondence(nonce_ / 2 + 1)}).first->second;
}

void Ledger::tell(WorkerId peer, const Note& note, bool urgent) {
  Correspondence& notes = mail(peer);
  notes.add(note);
  due_.insert(peer);
  if (urgent || notes.unsent() == kFullBatch) news_.urgent.push_back(peer);
}

RecordPtr Ledger::add(const ReferenceId& id, WorkerId owner, State state) {
  auto record = make_pooled<Record>();
  record->id = id;
  record->owner = owner;
  record->owned = owner == self_;
  // Zero means no fork.
  if (!record->owned) record->fork = (next_number_ = std::max<std::uint64_t>(next_number_, 1))++;
  record->state = state;
  touch(*record);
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

RecordPtr Ledger::reserve(WorkerId owner) {
  const ReferenceId id{self_, static_cast<std::uint32_t>(nonce_ >> 32), next_number_++};
  RecordPtr record = add(id, owner, State::kReserved);
  record->holds = 1;
  return record;
}

void Ledger::drop(const RecordPtr& record) {
  --record->holds;
  touch(*record);
  free_if_unused(record);
}

void Ledger::free_if_unused(const RecordPtr& record) {
  if (record->holds > 0 || !record->users.empty() || record->state == State::kLost) return;
  if (record->owned) {
    news_.ended.push_back(record);
  } else if (record->state == State::kConfirmed) {
    tell(record->owner, {Verb::kUserDelete, record->id}, false);
  }
  records_.erase(record->id);
}

void Ledger::add_user(Record& record, WorkerId user) {
  if (user != self_ && std::ranges::count(record.users, user) == 0) record.users.push_back(user);
  touch(record);
}

Ticket Ledger::send(WorkerId to, std::span<const RecordPtr> records, WireWriter& manifest) {
  for (const RecordPtr& record : records) {
    if (record->state == State::kReserved && record->owner != to)
      throw InvalidArgument("a reserved reference must be sent to its owner before any other worker");
  }
  Contact& peer = contact(to);
  Vector<Arrival::Item>& held = peer.sent[++peer.last_ticket];
  manifest.put(peer.mail.stamp()).put(peer.last_ticket);
  for (const RecordPtr& record : records) {
    Entry entry{record->id, record->owner, Entry::Kind::kLost};
    if (record->state == State::kConfirmed) entry.kind = Entry::Kind::kConfirmed;
    if (record->state == State::kCreating) entry.kind = Entry::Kind::kEarly;
    if (record->state == State::kReserved) {
      entry.kind = Entry::Kind::kCreates;
      record->state = State::kCreating;
    }
    manifest.put(entry);
    ++record->holds;
    touch(*record);
    held.push_back({record, entry.kind == Entry::Kind::kCreates});
  }
  return {peer.mail.stamp().from, peer.last_ticket};
}

void Ledger::withdraw(WorkerId to, Ticket ticket) {
  const Contact& peer = contact(to);
  if (ticket.term == peer.mail.stamp().from && peer.sent.contains(ticket.number))
    tell(to, {Verb::kWithdraw, {}, ticket.number}, false);
}

void Ledger::withdraw_all(WorkerId to) {
  for (const auto& [ticket, held] : contact(to).sent) tell(to, {Verb::kWithdraw, {}, ticket}, false);
}

void Ledger::refused(WorkerId to, const RecordPtr& record, const Error& reason) {
  if (record->state == State::kReserved && record->owner == to) settle(record, reason);
}

void Ledger::accepted(WorkerId by, Ticket ticket) {
  Contact& peer = contact(by);
  const auto found = peer.sent.find(ticket.number);
  if (ticket.term != peer.mail.stamp().from || found == peer.sent.end()) return;
  bool owns_one = false;
  for (const Arrival::Item& item : found->second) {
    if (item.creates && item.record->state == State::kCreating) settle(item.record, std::nullopt);
    owns_one |= item.record->owned;
  }
  // The child's fork request for that may still be on its way, and only the note is sure to come after it.
  if (!owns_one) release(by, ticket.number, std::nullopt);
}

void Ledger::release(WorkerId peer, std::uint64_t ticket, const Failure& failure) {
  const auto node = contact(peer).sent.extract(ticket);
  if (node.empty()) return;
  for (const Arrival::Item& item : node.mapped()) {
    if (item.creates && item.record->state == State::kCreating) settle(item.record, failure);
    drop(item.record);
  }
}

bool Ledger::admit(WorkerId peer, const Stamp& stamp) {
  Correspondence& notes = mail(peer);
  Correspondence::Verdict verdict = notes.judge(stamp);
  while (verdict == Correspondence::Verdict::kEnded) {
    lose(peer, PeerLost("peer lost: the owner of the reference has restarted, or had given this worker up"));
    verdict = notes.judge(stamp);
  }
  if (verdict == Correspondence::Verdict::kStale) due_.insert(peer);
  return verdict == Correspondence::Verdict::kCurrent;
}

std::shared_ptr<Arrival> Ledger::receive(WorkerId from, Bytes manifest) {
  WireReader reader(manifest);
  const auto stamp = reader.get<Stamp>();
  const auto ticket = reader.get<std::uint64_t>();
  Vector<Entry> entries;
  while (!reader.rest().empty()) {
    const Entry& entry = entries.emplace_back(reader.get<Entry>());
    const bool by_creator = entry.kind == Entry::Kind::kCreates || entry.kind == Entry::Kind::kEarly;
    if (entry.kind > Entry::Kind::kLost || (by_creator && entry.id.creator != from) ||
        (entry.kind == Entry::Kind::kCreates && entry.owner != self_)) {
      throw InvalidMessage("a message has a malformed reference");
    }
  }
  if (!admit(from, stamp) || !mail(from).first_sight(ticket)) return nullptr;

  auto arrival = make_pooled<Arrival>();
  arrival->from = from;
  arrival->ticket = {mail(from).stamp().from, ticket};
  for (const Entry& entry : entries) {
    RecordPtr record = take_in(from, entry);
    // One is the caller's, and one lasts until the arrival is settled.
    record->holds += 2;
    touch(*record);
    if (entry.kind == Entry::Kind::kCreates && record->owned) {
      add_user(*record, from);
      if (!record->settled()) settle(record, std::nullopt);
    }
    arrival->items.push_back({std::move(record), entry.kind == Entry::Kind::kCreates});
  }
  for (const Arrival::Item& item : arrival->items) {
    if (item.record->settled()) continue;
    item.record->arrivals.push_back(arrival);
    ++arrival->unsettled;
  }
  if (arrival->unsettled == 0) finish(arrival);
  return arrival;
}

RecordPtr Ledger::take_in(WorkerId from, const Entry& entry) {
  if (RecordPtr known = find(entry.id)) return known;
  if (entry.kind == Entry::Kind::kCreates) return add(entry.id, self_, State::kConfirmed);
  const bool early = entry.kind == Entry::Kind::kEarly;
  if (entry.kind == Entry::Kind::kLost || (entry.owner == self_ && !early)) {
    RecordPtr lost = add(entry.id, entry.owner, State::kLost);
    lost->failure = value_gone();
    return lost;
  }
  if (entry.owner == from && !early) {
    // The owner holds it until our child accept, which comes after this.
    tell(from, {Verb::kForkRequest, entry.id}, false);
    return add(entry.id, from, State::kConfirmed);
  }
  RecordPtr record = add(entry.id, entry.owner, State::kRequested);
  record->may_be_early = early;
  record->owned ? on_unknown(record) : request_fork(*record);
  return record;
}

void Ledger::request_fork(Record& record) {
  record.state = State::kRequested;
  tell(record.owner, {Verb::kForkRequest, record.id, record.fork}, true);
}

void Ledger::on_unknown(const RecordPtr& record) {
  if (!std::exchange(record->may_be_early, false)) return settle(record, value_gone());
  record->state = State::kAwaitingCreator;
  tell(record->id.creator, {Verb::kAskCreator, record->id}, true);
}

void Ledger::on_creation_over(const RecordPtr& record) {
  record->owned ? settle(record, value_gone()) : request_fork(*record);
}

void Ledger::settle(const RecordPtr& record, const Failure& failure) {
  record->state = failure ? State::kLost : State::kConfirmed;
  record->failure = failure;
  if (failure) {
    news_.ended.push_back(record);
    records_.erase(record->id);
  }
  for (const WorkerId asker : std::exchange(record->askers, {}))
    tell(asker, {Verb::kCreationOver, record->id}, true);
  for (const std::shared_ptr<Arrival>& arrival : std::exchange(record->arrivals, {})) {
    if (--arrival->unsettled > 0) continue;
    news_.settled.push_back(arrival);
    finish(arrival);
  }
}

void Ledger::finish(const std::shared_ptr<Arrival>& arrival) {
  if (arrival->ticket.term == mail(arrival->from).stamp().from)
    tell(arrival->from, {Verb::kChildAccept, {}, arrival->ticket.number}, false);
  for (const Arrival::Item& item : arrival->items) drop(item.record);
}

void Ledger::on_frame(WorkerId from, Bytes frame) {
  WireReader reader(frame);
  if (!admit(from, reader.get<Stamp>())) return;
  for (const Note& note : mail(from).read_frame(reader)) on_note(from, note);
  if (mail(from).has_frame()) due_.insert(from);
}

void Ledger::on_note(WorkerId from, const Note& note) {
  const RecordPtr record = find(note.id);
  const auto is = [&](State state) { return record && record->state == state; };
  switch (note.verb) {
    case Verb::kForkRequest: {
      const bool known = is(State::kConfirmed) && record->owned;
      if (known) add_user(*record, from);
      if (note.number != 0)
        tell(from, {known ? Verb::kUserAccept : Verb::kUnknown, note.id, note.number}, true);
      return;
    }
    case Verb::kUserAccept:
    case Verb::kUnknown:
      if (!is(State::kRequested) || record->fork != note.number) return;
      return note.verb == Verb::kUnknown ? on_unknown(record) : settle(record, std::nullopt);
    case Verb::kUserDelete:
      if (!record || std::erase(record->users, from) == 0) return;
      touch(*record);
      return free_if_unused(record);
    case Verb::kChildAccept:
      return release(from, note.number, std::nullopt);
    case Verb::kWithdraw:
      if (mail(from).first_sight(note.number)) tell(from, {Verb::kNeverCame, {}, note.number}, false);
      return;
    case Verb::kNeverCame:
      return release(from, note.number, value_gone());
    case Verb::kAskCreator:
      return is(State::kCreating) ? record->askers.push_back(from)
                                  : tell(from, {Verb::kCreationOver, note.id}, true);
    case Verb::kCreationOver:
      if (is(State::kAwaitingCreator)) on_creation_over(record);
      return;
  }
  throw InvalidMessage("it sends an unknown note about a reference");
}

void Ledger::lose(WorkerId peer, const Error& reason) {
  const auto found = contacts_.find(peer);
  if (found == contacts_.end()) return;
  Contact& lost = found->second;
  // First, so that its askers are not answered, nor its values deleted, in the new term.
  for (const RecordPtr& record : records()) {
    if (std::erase(record->users, peer) != 0) touch(*record);
    std::erase(record->askers, peer);
    if (record->owner == peer && record->state != State::kReserved &&
        !(record->owned && record->state == State::kConfirmed) && record->state != State::kLost) {
      settle(record, reason);
    }
  }
  while (!lost.sent.empty()) release(peer, lost.sent.begin()->first, reason);
  for (const RecordPtr& record : records()) {
    if (record->state == State::kAwaitingCreator && record->id.creator == peer) on_creation_over(record);
    if (record->owned && find(record->id) == record) free_if_unused(record);
  }
  lost.mail.restart();
  lost.last_ticket = 0;
}

bool Ledger::retry() {
  bool waiting = false;
  for (auto& [id, peer] : contacts_) {
    peer.mail.retry();
    if (peer.mail.has_frame()) due_.insert(id);
    waiting |= peer.mail.awaits_ack();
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
  for (const auto& [id, peer] : contacts_) all.push_back(id);
  return all;
}

bool Ledger::in_transit() const {
  return std::ranges::any_of(contacts_, [](const auto& entry) {
    return !entry.second.sent.empty() || entry.second.mail.unsent() > 0;
  });
}

}  // namespace tensorway::rpc::detail
