#pragma once

#include "protocol.h"
#include "references/ledger.h"
#include "tensorway/detail/handle.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::rpc::detail {

class Turn;
struct IncomingRequest;

/// A value that this worker owns, or will own once a request has created it. Owned by the progress lock.
struct OwnedValue {
  Promise<SharedValue> promise;
  Future<SharedValue> value;
  /// The request that is to create it.
  std::weak_ptr<IncomingRequest> creation;
  /// An actor's, from its first use.
  std::shared_ptr<Turn> turn;
};

/// One hold on a record, shared by the copies of a `Reference`. Must not be dropped under the lock.
struct ReferenceHandle {
  ReferenceHandle(Agent borrowed, AgentCore& core, RecordPtr held, bool creating);
  ReferenceHandle(const ReferenceHandle&) = delete;
  ReferenceHandle& operator=(const ReferenceHandle&) = delete;
  ~ReferenceHandle();

  Agent agent;
  AgentCore& core;
  const RecordPtr record;
  /// The reference came with the request that creates the value. If that has set no value when this handle is
  /// dropped, the value fails.
  const bool creates;
  const WorkerInfo& owner;
};

/// The references of an incoming message. Must not be dropped under the lock.
struct ReceivedReferences {
  std::vector<Reference> references;
  /// Why the message must be refused.
  Failure failure;
  std::shared_ptr<IncomingManifest> manifest;

  /// Under the lock. If false, `manifest->on_settled` is called under the lock once they are, and dropped
  /// outside it.
  [[nodiscard]] bool settled() const { return !manifest || manifest->unsettled == 0; }
};

using OnMessage = Callback<void(Message*, const Failure&)>;

/// Wraps the `done` of `receive_message`, so that it gets the message with the references of `received`, once
/// those are settled.
OnMessage with_references(std::shared_ptr<ReceivedReferences> received, OnMessage done);

/// Runs an agent's `Ledger`: gives it pipes, timers and threads. Owned by the progress lock, so the protocol
/// needs no handler thread.
class ReferenceManager {
 public:
  explicit ReferenceManager(AgentCore& agent) : agent_(agent) {}

  void start(WorkerId self, std::uint64_t nonce) { ledger_.emplace(self, nonce); }
  /// After the links have closed. What local handles hold stays.
  void close();

  static ReferenceHandle& handle_of(const Reference& reference) {
    return tensorway::detail::alive(reference.handle_);
  }
  static long copies_of(const Reference& reference) { return reference.handle_.use_count(); }

  // The caller must not drop what these give under the lock.
  Reference own(std::shared_ptr<Value> value);
  Reference reserve(WorkerId owner, bool actor);
  Reference hold(const RecordPtr& record);
  /// Throws `InvalidMessage`.
  std::shared_ptr<ReceivedReferences> receive(WorkerId from, Bytes manifest);

  /// These call the `Ledger` method of the same name, and act on its events.
  ManifestId send(WorkerId to, std::span<const Reference> references, WireWriter& manifest);
  void withdraw(WorkerId to, ManifestId manifest_id);
  void refused(WorkerId to, std::span<const Reference> references, const Error& reason);
  void accepted(WorkerId by, ManifestId manifest_id);
  void on_frame(WorkerId from, Bytes frame);
  void drop(const ReferenceHandle& handle);

  /// One of a peer's links has closed. `lost` says why, if that ends the contact.
  void on_link_closed(WorkerId peer, const Failure& lost);

  /// For an owned or lost record. Counts as a use of the value, so the cycle collector spares it.
  OwnedValue& owned_value_of(const RecordPtr& record);
  /// Likewise, for an actor. The turn is taken until the value has been made, or has failed.
  const std::shared_ptr<Turn>& turn_of(const RecordPtr& actor);
  /// Sends the notes that were held back to be batched.
  void flush();

  [[nodiscard]] const Ledger& ledger() const { return *ledger_; }
  /// Whether values are about to be dropped.
  [[nodiscard]] bool freeing() const { return freeing_ > 0; }
  /// The worker with that id, or a placeholder named "unknown:ID".
  const WorkerInfo& info_of(WorkerId id);

 private:
  Reference make_reference(RecordPtr record, bool creates = false);
  /// Call this after every step of the ledger. Values that end are dropped on the agent's threads, or with
  /// `local` on this thread once it unlocks.
  void process_events(bool local = false);
  void transmit(WorkerId to);
  /// Whether a worker that is unknown here may be a newcomer that has yet to introduce itself.
  bool may_be_joining(WorkerId id);
  void schedule_retry();

  AgentCore& agent_;
  std::optional<Ledger> ledger_;
  Engine::TimerId flush_;
  Engine::TimerId retry_;
  bool processing_ = false;
  std::size_t freeing_ = 0;
  std::map<WorkerId, WorkerInfo> unknown_workers_;
  std::map<WorkerId, Clock::time_point> awaited_since_;
};

}  // namespace tensorway::rpc::detail
