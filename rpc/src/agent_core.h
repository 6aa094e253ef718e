#pragma once

#include <atomic>
#include <map>

#include "actor_names.h"
#include "barrier.h"
#include "barrier_coordinator.h"
#include "cycle_collector.h"
#include "membership.h"
#include "open_group.h"
#include "receive_budget.h"
#include "reference_manager.h"
#include "send_budget.h"
#include "slow_handlers.h"
#include "wait_graph.h"
#include "work_counter.h"

namespace tensorway::rpc::detail {

/// The state behind an `Agent`. Owned by the progress lock.
///
/// The life of a call:
/// 1. `call` builds an `OutgoingMessage`, and gets the `Link` to the callee from `Membership`, which dials if
///    there is none. `Link::call` records the call under its id, and sends it on the link's pipe.
/// 2. At the callee, `Link::on_message` passes the request to the link's `RequestDispatcher`. That receives
///    its large tensors, if any, and queues the handler for one of the context's threads.
/// 3. The handler's `Responder` sends the response on the same link.
/// 4. At the caller, `Link::on_response` finds the call by its id, receives the tensors and completes the
///    future.
class AgentCore final : public tensorway::detail::ListenerEnd::Sink,
                        public std::enable_shared_from_this<AgentCore> {
 public:
  static std::shared_ptr<AgentCore> create(std::string name, Registry registry, Config config,
                                           const AgentOptions& options);
  AgentCore(std::shared_ptr<ContextCore> context, DevicePlacement placement);
  static AgentCore& of(const Agent& agent) { return tensorway::detail::alive(agent.core_); }

  // Safe without the lock.

  [[nodiscard]] const std::shared_ptr<ContextCore>& context() const { return context_; }
  [[nodiscard]] const DevicePlacement& placement() const { return placement_; }
  [[nodiscard]] tensorway::detail::EngineCore& engine() const { return context_->engine(); }
  [[nodiscard]] const std::string& url() const { return listener_->url(); }
  [[nodiscard]] bool started() const { return started_.load(std::memory_order_acquire); }
  /// Throws `InvalidArgument` before `start`.
  [[nodiscard]] WorkerTable& worker_table() const;
  [[nodiscard]] Error closed_error() const;
  [[nodiscard]] Agent borrow() { return Agent(shared_from_this()); }
  [[nodiscard]] CycleCollector& cycles() { return cycles_; }
  /// Throws `InvalidArgument` or `InvalidMessage` if the message's references cannot be sent.
  void check_references(const Message& message) const;

  // These take the lock.

  void add_handler(MessageType type, AnyHandler handler);
  void on_member_change(Membership::OnChange callback);
  void start(std::vector<WorkerInfo> workers, bool open);
  std::vector<WorkerInfo> workers();
  PendingCall call(WorkerId to, Message request, const SendOptions& options, const Delivery& delivery);
  Future<bool> cancel(const PendingCall& call);
  void reclaim(const PendingCall& call);
  void announce_failure(std::string_view cause, Clock::duration timeout);
  Operation<void> post(WorkerId to, Message message, const SendOptions& options);
  Reference own(std::shared_ptr<Value> value);
  Reference reserve(WorkerId owner, bool actor);
  void set_tracer(Tracer tracer);
  std::optional<PipeInfo> pipe_info(WorkerId to);
  /// The part of `shutdown` that does not wait.
  void close();
  void shutdown();

  // Under the lock.

  [[nodiscard]] bool closed() const { return closed_; }
  [[nodiscard]] std::shared_ptr<const AnyHandler> handler_for(MessageType type) const;
  WorkCounter& work() { return work_counter_; }
  BarrierCoordinator& coordinator() { return coordinator_; }
  Membership& membership() { return membership_; }
  OpenGroup& open_group() { return open_group_; }
  ReferenceManager& references() { return references_; }
  ReceiveBudget& receive_budget() { return receive_budget_; }
  ResponseBudget& response_budget() { return response_budget_; }
  Barrier::State& barrier() { return barrier_; }
  ActorNames& actor_names() { return actor_names_; }
  SlowHandlers& slow_handlers() { return slow_handlers_; }
  WaitGraph& waits() { return waits_; }
  /// The front end's event loop, as a turn that each step of a coroutine has.
  Turn& event_loop() { return event_loop_; }
  /// The epoch of what this thread sends.
  [[nodiscard]] Epoch current_epoch() const;

  /// Sends a control request, which the peer's agent answers without a handler: see protocol.h. `header`
  /// gives its type, flags and epoch.
  Future<Message> call_control(Link& link, Header header, Bytes metadata = {}, Timeout timeout = {});
  /// The same, and dials if there is no link.
  Future<Message> call_control(Peer& to, Header header, Bytes metadata = {}, Timeout timeout = {});
  /// Sends `kFlush` on each link that has carried one-way messages. Each future succeeds once the peer has
  /// counted those as work.
  std::vector<Future<Message>> flush_links();

 private:
  /// Waits for room in the queue to worker `to`, then calls `how(link, outgoing, timeout)` under the lock.
  template <typename T, typename How>
  Operation<T> send(WorkerId to, Message message, SendOptions options, const Delivery& delivery, How how);

  /// As `PipeEnd::room`, for the bounds of `RequestBudget`.
  Future<void> room_in_budget(Link& link, const OutgoingMessage& message, Timeout timeout);
  void require_unstarted(const char* message_if_started) const;

  std::shared_ptr<PipeEnd::Sink> on_pipe(std::shared_ptr<PipeEnd> pipe) override {
    return membership_.accept(std::move(pipe));
  }
  void on_listener_closed() override {}

  const std::shared_ptr<ContextCore> context_;
  const DevicePlacement placement_;
  std::shared_ptr<tensorway::detail::ListenerEnd> listener_;
  std::unique_ptr<WorkerTable> worker_table_;
  std::atomic<bool> started_ = false;
  bool closed_ = false;
  std::map<MessageType, std::shared_ptr<const AnyHandler>> handlers_;

  ReceiveBudget receive_budget_;
  ResponseBudget response_budget_;

  Membership membership_{*this};
  OpenGroup open_group_{*this};
  MessageId last_id_ = 0;

  ReferenceManager references_{*this};
  CycleCollector cycles_{*this};

  ActorNames actor_names_{*this};
  SlowHandlers slow_handlers_{*this};
  WaitGraph waits_{*this};
  Turn event_loop_{engine(), 0, /*unmade=*/false};

  WorkCounter work_counter_;
  Barrier::State barrier_;
  BarrierCoordinator coordinator_{*this};
};

}  // namespace tensorway::rpc::detail
