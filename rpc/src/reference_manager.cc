#include "reference_manager.h"

#include <fmt/format.h>

#include "agent_core.h"

namespace tensorway::rpc::detail {
namespace {

/// How long a note that nobody waits for stays back, so that a busy worker sends few frames.
constexpr Clock::duration kLinger = std::chrono::milliseconds(1);
constexpr Clock::duration kRetryInterval = std::chrono::milliseconds(500);

}  // namespace

Anchor::Anchor(Agent borrowed, AgentCore& core, RecordPtr held, bool creating)
    : agent(std::move(borrowed)),
      core(core),
      record(std::move(held)),
      creates(creating),
      owner(core.references().info_of(record->owner)) {}

Anchor::~Anchor() {
  if (core.engine().inherited()) return;
  const Engine::Lock lock(core.engine());
  core.references().drop(*this);
}

const WorkerInfo& References::info_of(WorkerId id) {
  if (const Peer* peer = agent_.roster().find(id)) return peer->info;
  return strangers_.try_emplace(id, WorkerInfo{fmt::format("unknown:{}", id), id, {}}).first->second;
}

Reference References::handle(RecordPtr record, bool creates) {
  return Reference(make_pooled<Anchor>(agent_.borrow(), agent_, std::move(record), creates));
}

Reference References::own(std::shared_ptr<Value> value) {
  RecordPtr record = ledger_->own();
  slot_of(record).promise.succeed(std::move(value));
  return handle(std::move(record));
}

Reference References::reserve(WorkerId owner) { return handle(ledger_->reserve(owner)); }

Slot& References::slot_of(const RecordPtr& record) {
  ledger_->touch(*record);
  if (!record->slot) {
    auto slot = make_pooled<Slot>();
    slot->promise = Promise<SharedValue>(agent_.engine());
    slot->value = slot->promise.future();
    if (record->failure) slot->promise.fail(*record->failure);
    record->slot = std::move(slot);
  }
  return *static_cast<Slot*>(record->slot.get());
}

void References::drop(const Anchor& anchor) {
  if (anchor.creates) {
    if (auto& promise = slot_of(anchor.record).promise; promise.pending())
      promise.fail(RemoteError("the call that was to create the value has ended without one"));
  }
  ledger_->drop(anchor.record);
  react(/*local=*/true);
}

Ticket References::send(WorkerId to, std::span<const Reference> references, WireWriter& manifest) {
  Vector<RecordPtr> records;
  records.reserve(references.size());
  for (const Reference& reference : references) records.push_back(reference.anchor_->record);
  return ledger_->send(to, records, manifest);
}

void References::withdraw(WorkerId to, Ticket ticket) {
  ledger_->withdraw(to, ticket);
  react();
}

void References::refused(WorkerId to, std::span<const Reference> references, const Error& reason) {
  for (const Reference& reference : references) ledger_->refused(to, reference.anchor_->record, reason);
  react();
}

void References::accepted(WorkerId by, Ticket ticket) {
  ledger_->accepted(by, ticket);
  react();
}

std::shared_ptr<Received> References::receive(WorkerId from, Bytes manifest) {
  auto received = make_pooled<Received>();
  // It outlives whatever may go wrong before the caller has put it somewhere.
  agent_.engine().dispose(received);
  received->arrival = ledger_->receive(from, manifest);
  if (received->arrival) {
    received->references.reserve(received->arrival->items.size());
    for (const Arrival::Item& item : received->arrival->items)
      received->references.push_back(handle(item.record, item.creates));
  } else {
    received->failure = PeerLost("peer lost: a message's references are from before contact was broken");
  }
  react();
  return received;
}

void References::on_frame(WorkerId from, Bytes frame) {
  const Failure failure = attempt(ErrorKind::kPeerLost, [&] { ledger_->on_frame(from, frame); });
  react();
  if (failure) failure->raise();
}

void References::on_link_closed(WorkerId peer, const Failure& lost) {
  if (!ledger_) return;
  // Frames that went down with the pipe are sent again, but messages are not.
  lost ? ledger_->lose(peer, *lost) : ledger_->withdraw_all(peer);
  // With a pipe left, the peer may not have noticed.
  if (const Peer* member = agent_.roster().find(peer); member != nullptr && !member->links.empty()) {
    ledger_->mail(peer).owe_frame();
    transmit(peer);
  }
  react();
}

void References::close() {
  agent_.engine().cancel_timer(flush_);
  agent_.engine().cancel_timer(retry_);
  if (!ledger_) return;
  for (const WorkerId peer : ledger_->peers()) ledger_->lose(peer, agent_.closed_error());
  for (const RecordPtr& record : ledger_->records()) {
    if (!record->owned) continue;
    if (auto& promise = slot_of(record).promise; promise.pending()) promise.fail(agent_.closed_error());
  }
  react();
}

void References::react(bool local) {
  // Sending can close a pipe, and so come back here.
  if (std::exchange(reacting_, true)) return;
  Engine& engine = agent_.engine();
  while (ledger_->has_news()) {
    Ledger::News news = ledger_->take_news();
    std::vector<std::shared_ptr<void>> slots;
    for (const RecordPtr& record : news.ended) {
      if (!record->slot) continue;
      if (auto& promise = slot_of(record).promise; promise.pending())
        promise.fail(record->failure.value_or(Closed("nothing refers to the value any more")));
      local ? engine.dispose(std::move(record->slot)) : slots.push_back(std::move(record->slot));
    }
    if (!slots.empty()) {
      ++freeing_;
      // Their destructors are the user's code.
      engine.post(Engine::Queue::kCallbacks,
                  [this, agent = agent_.shared_from_this(), slots = std::move(slots)]() mutable {
                    slots.clear();
                    const Engine::Lock lock(agent->engine());
                    --freeing_;
                  });
    }
    for (const std::shared_ptr<Arrival>& arrival : news.settled) {
      if (!arrival->then) continue;
      arrival->then();
      engine.defer([then = std::move(arrival->then)] {});
    }
    for (const WorkerId peer : news.urgent) transmit(peer);
  }
  reacting_ = false;
  if (ledger_->has_due() && flush_.serial == 0 && !agent_.closed())
    flush_ = engine.start_timer(kLinger, [this] { flush(); });
}

void References::flush() {
  agent_.engine().cancel_timer(flush_);
  for (const WorkerId peer : ledger_->take_due()) transmit(peer);
  react();
}

bool References::may_yet_come(WorkerId id) {
  if (agent_.roster().find(id) != nullptr || !agent_.roster().open()) return false;
  const Clock::time_point since = awaited_since_.try_emplace(id, Clock::now()).first->second;
  return Clock::now() - since < agent_.context()->config().peer_timeout;
}

void References::transmit(WorkerId to) {
  Correspondence& mail = ledger_->mail(to);
  if (may_yet_come(to)) return schedule_retry();
  awaited_since_.erase(to);
  const Failure failure = attempt(ErrorKind::kPeerLost, [&] {
    while (mail.has_frame()) {
      Peer& peer = agent_.roster().at(to);
      // A mere acknowledgement is no reason to dial.
      if (peer.links.empty() && !mail.awaits_ack()) return void(mail.take_frame());
      // One that is leaving can no longer be called, but may be waiting for this.
      Link& link = peer.links.empty() ? agent_.membership().link_to(peer) : *peer.links.front();
      link.tell_in_metadata(kNotes, mail.take_frame().bytes());
    }
  });
  if (failure) {
    const bool unknown = failure->kind() == ErrorKind::kInvalidArgument;
    ledger_->lose(to, unknown ? PeerLost(std::string("peer lost: ") + failure->what()) : *failure);
  }
  if (mail.awaits_ack()) schedule_retry();
}

void References::schedule_retry() {
  if (retry_.serial != 0 || agent_.closed()) return;
  retry_ = agent_.engine().start_timer(kRetryInterval, [this] {
    retry_ = {};
    if (ledger_->retry()) schedule_retry();
    flush();
  });
}

}  // namespace tensorway::rpc::detail
