#pragma once

#include <array>
#include <optional>
#include <variant>

#include "receive_budget.h"
#include "references/ledger.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::rpc::detail {

class Link;
struct ReceivedReferences;
struct IncomingRequest;

using AnyHandler = std::variant<Handler, AsyncHandler, OneWayHandler>;

/// A receive window: limits the bytes that one pipe receives ahead of its handlers, for one lane or one kind
/// of request. Owned by the progress lock.
struct Window {
  /// Requests whose bulk buffers are still at the sender, in order of arrival.
  List<std::shared_ptr<IncomingRequest>> waiting;
  /// Bulk bytes that are received, or being received, for requests whose handlers have not started.
  std::size_t bytes = 0;
};

/// A request or one-way message, from the arrival of its descriptor until its response. Owned by the progress
/// lock until its handler starts.
struct IncomingRequest {
  std::shared_ptr<Link> link;
  std::shared_ptr<Incoming> incoming;
  Header header;
  std::shared_ptr<const AnyHandler> handler;
  /// Set once its bulk buffers are in. A message without any is unpacked on the handler's thread instead.
  std::optional<Message> message;
  /// Null if it has no references.
  std::shared_ptr<ReceivedReferences> received;
  DeviceMap response_map;
  Failure failure;
  /// How many of two things the handler still waits for: the bulk buffers, and the settling of the
  /// references.
  int parts_missing = 1;
  /// It has been answered with an error, and moves through its lane only to keep the order.
  bool cancelled = false;
  /// Its caller has timed out. It still runs if it has `kRunsLate`.
  bool expired = false;
  /// A handler, here or on a peer, may be blocked on this request, so it must not queue behind ordinary ones.
  bool awaited = false;

  /// The state of the bulk buffers, which are those that did not come inline with the descriptor. `window` is
  /// set from `kWaiting` on, and `kind` from `kFetched` on.
  enum class Bulk : std::uint8_t { kNone, kAnnounced, kWaiting, kFetched };
  Bulk bulk = Bulk::kNone;
  Window* window = nullptr;
  List<std::shared_ptr<IncomingRequest>>::iterator position;
  ReceiveBudget::Kind kind{};
  /// Whether the sender has started its transfers.
  bool sender_ready = false;

  /// Whether a task for its handler has been queued, and whether that task has begun.
  bool dispatched = false;
  bool started = false;
};

/// Takes one pipe's requests to their handlers: receives bulk buffers as far ahead as the receive window
/// allows, waits for references to settle, and keeps lanes in order. Owned by the progress lock.
class RequestDispatcher final : ReceiveBudget::Waiter {
 public:
  explicit RequestDispatcher(Link& link) : link_(link) {}

  void add(std::shared_ptr<Incoming> incoming, const Header& header,
           std::shared_ptr<ReceivedReferences> received);
  /// Drops the request if its handler has not started, and returns whether it did.
  bool cancel(MessageId id);
  /// Handles `kExpired`: the request's caller has timed out.
  void expire(MessageId id);
  void on_answered(MessageId id);
  /// Marks the request as `awaited`, because a thread waits for a value that it creates. Otherwise it could
  /// queue behind the very handlers that wait for it.
  void prioritize(const std::shared_ptr<IncomingRequest>& request);

  /// The epoch of the handler that this thread runs for `agent`, if any.
  static std::optional<Epoch> running_epoch(const AgentCore& agent);

 private:
  struct LaneQueue {
    Deque<std::shared_ptr<IncomingRequest>> requests;
    /// The request that has left `requests` for its handler.
    std::weak_ptr<IncomingRequest> head;
    bool running = false;
    Window window;
    /// Set when a message was lost and its sender may never know. Then no later message of the lane runs.
    Failure broken;
  };

  /// Answers a request that has not started with `reason`, and discards its buffers.
  void drop_unstarted(const std::shared_ptr<IncomingRequest>& request, const Error& reason);
  void mark_awaited(const std::shared_ptr<IncomingRequest>& request);
  /// Fails the values that request `id` was to create, as that of `remote` does.
  void fail_creations(MessageId id, const Error& reason);
  [[nodiscard]] ReceiveBudget::Kind kind_of(const IncomingRequest& request) const;
  void enter_window(const std::shared_ptr<IncomingRequest>& request);
  /// Returns the request's bytes to its window and to the agent's budget.
  void leave_window(IncomingRequest& request);
  /// Starts to receive the window's waiting requests, for as long as it and the agent's budget have room.
  void fetch_waiting(Window& window);
  void on_turn(ReceiveBudget::Kind kind) override;
  /// Counts down `parts_missing`, and dispatches the request at zero, or lets its lane do so.
  void on_part_ready(const std::shared_ptr<IncomingRequest>& request);
  void advance_lane(Lane lane);
  void dispatch(std::shared_ptr<IncomingRequest> request);

  // On a handler thread, without the lock.
  void run(const std::shared_ptr<IncomingRequest>& request);
  /// Gives the reason if the handler could not be run.
  Failure invoke(const std::shared_ptr<IncomingRequest>& request, const AnyHandler& handler);

  Link& link_;
  /// The windows of requests without a lane, by `ReceiveBudget::Kind`.
  std::array<Window, 3> windows_;
  Map<Lane, LaneQueue> lanes_;
  Map<MessageId, std::weak_ptr<IncomingRequest>> unstarted_;
  /// The values that unanswered requests are to create.
  Map<MessageId, Vector<RecordPtr>> creating_;
  /// How many requests wait in all windows. While any does, it keeps this object alive for `on_turn`.
  std::size_t waiting_ = 0;
};

}  // namespace tensorway::rpc::detail
