#include "reference_manager.h"

#include <fmt/format.h>

#include "agent_core.h"

namespace tensorway::rpc::detail {
namespace {

/// How long a note that nobody waits for stays back, so that a busy worker sends few frames.
constexpr Clock::duration kLinger = std::chrono::milliseconds(1);
constexpr Clock::duration kRetryInterval = std::chrono::milliseconds(500);

}  // namespace

OnMessage with_references(std::shared_ptr<ReceivedReferences> received, OnMessage done) {
  if (!received) return done;
  return [received = std::move(received), done = std::move(done)](Message* message,
                                                                  const Failure& failure) mutable {
    if (message == nullptr) return done(nullptr, failure);
    if (received->failure) return done(nullptr, received->failure);
    message->references = std::move(received->references);
    if (received->settled()) return done(message, failure);
    received->manifest->on_settled = [done = std::move(done), kept = std::move(*message)]() mutable {
      done(&kept, std::nullopt);
    };
  };
}

ReferenceHandle::ReferenceHandle(Agent borrowed, AgentCore& core, RecordPtr held, bool creating)
    : agent(std::move(borrowed)),
      core(core),
      record(std::move(held)),
      creates(creating),
      owner(core.references().info_of(record->owner)) {}

ReferenceHandle::~ReferenceHandle() {
  if (core.engine().inherited()) return;
  const Engine::Lock lock(core.engine());
  core.references().drop(*this);
}

const WorkerInfo& ReferenceManager::info_of(WorkerId id) {
  if (const Peer* peer = agent_.worker_table().find(id)) return peer->info;
  return unknown_workers_.try_emplace(id, WorkerInfo{fmt::format("unknown:{}", id), id, {}}).first->second;
}

Reference ReferenceManager::make_reference(RecordPtr record, bool creates) {
  return Reference(make_pooled<ReferenceHandle>(agent_.borrow(), agent_, std::move(record), creates));
}

Reference ReferenceManager::own(std::shared_ptr<Value> value) {
  RecordPtr record = ledger_->own();
  owned_value_of(record).promise.succeed(std::move(value));
  return make_reference(std::move(record));
}

Reference ReferenceManager::reserve(WorkerId owner, bool actor) {
  return make_reference(ledger_->reserve(owner, actor));
}

Reference ReferenceManager::hold(const RecordPtr& record) {
  ++record->holds;
  return make_reference(record);
}

const std::shared_ptr<Turn>& ReferenceManager::turn_of(const RecordPtr& actor) {
  OwnedValue& owned = owned_value_of(actor);
  if (owned.turn) return owned.turn;
  const bool unmade = !owned.value.done();
  owned.turn = std::make_shared<Turn>(agent_.engine(), agent_.context()->config().receive_window, unmade);
  if (unmade) when_done(agent_.engine(), owned.value, [turn = owned.turn] { turn->on_made(); });
  return owned.turn;
}

OwnedValue& ReferenceManager::owned_value_of(const RecordPtr& record) {
  ledger_->bump_version(*record);
  if (!record->owned_value) {
    auto owned_value = make_pooled<OwnedValue>();
    owned_value->promise = Promise<SharedValue>(agent_.engine());
    owned_value->value = owned_value->promise.future();
    if (record->failure) owned_value->promise.fail(*record->failure);
    record->owned_value = std::move(owned_value);
  }
  return *static_cast<OwnedValue*>(record->owned_value.get());
}

void ReferenceManager::drop(const ReferenceHandle& handle) {
  if (handle.creates) {
    if (auto& promise = owned_value_of(handle.record).promise; promise.pending())
      promise.fail(RemoteError("the call that was to create the value has ended without one"));
  }
  ledger_->drop(handle.record);
  process_events(/*local=*/true);
}

ManifestId ReferenceManager::send(WorkerId to, std::span<const Reference> references, WireWriter& manifest) {
  Vector<RecordPtr> records;
  records.reserve(references.size());
  for (const Reference& reference : references) records.push_back(reference.handle_->record);
  return ledger_->send(to, records, manifest);
}

void ReferenceManager::withdraw(WorkerId to, ManifestId manifest_id) {
  ledger_->withdraw(to, manifest_id);
  process_events();
}

void ReferenceManager::refused(WorkerId to, std::span<const Reference> references, const Error& reason) {
  for (const Reference& reference : references) ledger_->refused(to, reference.handle_->record, reason);
  process_events();
}

void ReferenceManager::accepted(WorkerId by, ManifestId manifest_id) {
  ledger_->accepted(by, manifest_id);
  process_events();
}

std::shared_ptr<ReceivedReferences> ReferenceManager::receive(WorkerId from, Bytes manifest) {
  auto received = make_pooled<ReceivedReferences>();
  // Keep it until the lock is released, so that an exception cannot destroy it under the lock.
  agent_.engine().dispose(received);
  received->manifest = ledger_->receive(from, manifest);
  if (received->manifest) {
    received->references.reserve(received->manifest->items.size());
    for (const IncomingManifest::Item& item : received->manifest->items)
      received->references.push_back(make_reference(item.record, item.creates));
  } else {
    received->failure = PeerLost("peer lost: a message's references are from before contact was broken");
  }
  process_events();
  return received;
}

void ReferenceManager::on_frame(WorkerId from, Bytes frame) {
  const Failure failure = attempt(ErrorKind::kPeerLost, [&] { ledger_->on_frame(from, frame); });
  process_events();
  if (failure) failure->raise();
}

void ReferenceManager::on_link_closed(WorkerId peer, const Failure& lost) {
  if (!ledger_) return;
  // Frames that went down with the pipe are sent again, but messages are not.
  lost ? ledger_->on_peer_lost(peer, *lost) : ledger_->withdraw_all(peer);
  // If another pipe is left, the peer may not have noticed. A frame tells it the current term.
  if (const Peer* member = agent_.worker_table().find(peer); member != nullptr && !member->links.empty()) {
    ledger_->notes(peer).force_frame();
    transmit(peer);
  }
  process_events();
}

void ReferenceManager::close() {
  agent_.engine().cancel_timer(flush_);
  agent_.engine().cancel_timer(retry_);
  if (!ledger_) return;
  for (const WorkerId peer : ledger_->peers()) ledger_->on_peer_lost(peer, agent_.closed_error());
  for (const RecordPtr& record : ledger_->records()) {
    if (!record->owned) continue;
    if (auto& promise = owned_value_of(record).promise; promise.pending())
      promise.fail(agent_.closed_error());
  }
  process_events();
}

void ReferenceManager::process_events(bool local) {
  // Sending can close a pipe, and so come back here.
  if (std::exchange(processing_, true)) return;
  Engine& engine = agent_.engine();
  while (ledger_->has_events()) {
    Ledger::Events events = ledger_->take_events();
    std::vector<std::shared_ptr<void>> dropped;
    for (const RecordPtr& record : events.ended) {
      if (!record->owned_value) continue;
      if (auto& promise = owned_value_of(record).promise; promise.pending())
        promise.fail(record->failure.value_or(Closed("nothing refers to the value any more")));
      local ? engine.dispose(std::move(record->owned_value))
            : dropped.push_back(std::move(record->owned_value));
    }
    if (!dropped.empty()) {
      ++freeing_;
      // Their destructors are the user's code.
      engine.post(Engine::Queue::kCallbacks,
                  [this, agent = agent_.shared_from_this(), dropped = std::move(dropped)]() mutable {
                    dropped.clear();
                    const Engine::Lock lock(agent->engine());
                    --freeing_;
                  });
    }
    for (const std::shared_ptr<IncomingManifest>& incoming_manifest : events.settled) {
      if (!incoming_manifest->on_settled) continue;
      incoming_manifest->on_settled();
      engine.defer([then = std::move(incoming_manifest->on_settled)] {});
    }
    for (const WorkerId peer : events.urgent) transmit(peer);
  }
  processing_ = false;
  if (ledger_->has_due() && flush_.serial == 0 && !agent_.closed())
    flush_ = engine.start_timer(kLinger, [this] { flush(); });
}

void ReferenceManager::flush() {
  agent_.engine().cancel_timer(flush_);
  for (const WorkerId peer : ledger_->take_due()) transmit(peer);
  process_events();
}

bool ReferenceManager::may_be_joining(WorkerId id) {
  if (agent_.worker_table().find(id) != nullptr || !agent_.worker_table().open()) return false;
  const Clock::time_point since = awaited_since_.try_emplace(id, Clock::now()).first->second;
  return Clock::now() - since < agent_.context()->config().peer_timeout;
}

void ReferenceManager::transmit(WorkerId to) {
  ReliableNoteQueue& notes = ledger_->notes(to);
  if (may_be_joining(to)) return schedule_retry();
  awaited_since_.erase(to);
  const Failure failure = attempt(ErrorKind::kPeerLost, [&] {
    while (notes.has_frame()) {
      Peer& peer = agent_.worker_table().at(to);
      // A mere acknowledgement is no reason to dial.
      if (peer.links.empty() && !notes.awaits_ack()) return void(notes.take_frame());
      // Prefer an existing link: `link_to` refuses a peer that is leaving, which may still be waiting for
      // these notes.
      Link& link = peer.links.empty() ? agent_.membership().link_to(peer) : *peer.links.front();
      link.send_control_in_metadata(kNotes, notes.take_frame().bytes());
    }
  });
  if (failure) {
    const bool unknown = failure->kind() == ErrorKind::kInvalidArgument;
    ledger_->on_peer_lost(to, unknown ? PeerLost(std::string("peer lost: ") + failure->what()) : *failure);
  }
  if (notes.awaits_ack()) schedule_retry();
}

void ReferenceManager::schedule_retry() {
  if (retry_.serial != 0 || agent_.closed()) return;
  retry_ = agent_.engine().start_timer(kRetryInterval, [this] {
    retry_ = {};
    if (ledger_->retry()) schedule_retry();
    flush();
  });
}

}  // namespace tensorway::rpc::detail
