#pragma once

#include <atomic>
#include <optional>
#include <variant>

#include "receive_budget.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::rpc::detail {

class Link;
class RequestDispatcher;
class Turn;
struct ReceivedReferences;
struct Record;
struct Wait;

using AnyHandler = std::variant<Handler, AsyncHandler, OneWayHandler>;
using RequestPtr = std::shared_ptr<IncomingRequest>;

/// A receive window: limits the bytes that one pipe receives ahead of its handlers, for one lane or one kind
/// of request. Owned by the progress lock.
struct Window final : ReceiveBudget::Waiter {
  void on_room() override;

  /// Both are set when the first request enters.
  RequestDispatcher* dispatcher = nullptr;
  ReceiveBudget* budget = nullptr;
  /// Requests whose bulk buffers are still at the sender, in order of arrival.
  List<RequestPtr> waiting;
  /// Bulk bytes that are received, or being received, for requests whose handlers have not started.
  std::size_t bytes = 0;
};

/// A request or one-way message, from the arrival of its descriptor until its response. Owned by the progress
/// lock, except that from the start of its handler `incoming`, `handler`, `message`, `received`,
/// `response_map` and `stream_lane` are the handler's.
struct IncomingRequest {
  [[nodiscard]] bool is_method() const { return actor && role == CallDetails::Role::kMethod; }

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
  /// Picks its device streams, as for `Streams::Scope`.
  Lane stream_lane = kNoLane;

  // From its `CallDetails`; constant.
  FunctionName function;
  CallDetails::Role role = CallDetails::Role::kFunction;
  bool streams = false;
  /// The actor that it runs on or makes, and that actor's turn.
  ReferenceId actor_id;
  std::weak_ptr<Record> actor_record;
  std::shared_ptr<Turn> actor;

  /// Empty if it runs in no order, or has been dropped from an actor's lane.
  std::optional<LaneId> lane;
  /// Its place in that lane's queue, until it is the lane's next to run.
  std::optional<List<RequestPtr>::iterator> place_in_lane;
  /// How many of two things the handler still waits for: the bulk buffers, and the settling of the
  /// references.
  int parts_missing = 1;
  /// A handler, here or on a peer, may be blocked on this request, so it must not queue behind ordinary ones.
  bool awaited = false;

  /// The state of the bulk buffers, which are those that did not come inline with the descriptor. `window` is
  /// set from `kWaiting` on, and `kind` from `kFetched` on.
  enum class Bulk : std::uint8_t { kNone, kAnnounced, kWaiting, kFetched };
  Bulk bulk = Bulk::kNone;
  Window* window = nullptr;
  List<RequestPtr>::iterator position;
  ReceiveBudget::Kind kind{};
  /// Whether the sender has started its transfers.
  bool sender_ready = false;

  /// Whether a task for its handler has been queued, and whether that task has begun.
  bool dispatched = false;
  bool started = false;
  Clock::time_point arrived_at;
  /// Whether its handler has answered, or will never run.
  bool finished = false;
  /// The agent has answered it with an error. If it had not started, it moves on only to keep the order.
  bool abandoned = false;
  /// Its caller timed out before it started. It still runs if it has `kRunsLate`.
  bool expired = false;
  /// Its caller timed out after it had started. The handler reads this without the lock.
  std::atomic<bool> overdue = false;
  /// Its caller cancelled it after it had started, but before it turned out to be resumable.
  bool cancel_refused = false;
  /// What its handler waits for now.
  List<Wait*> waits;

  // For a `ResumableCall`.
  bool resumable = false;
  bool on_event_loop = false;
  Task on_abandoned;
  /// Owned by the step that is running.
  Streams::Current current_streams;
  /// The items that the reader has yet to take, and the wait for it while those fill the window.
  StreamCredit unread;
  Promise<void> room;
  std::shared_ptr<Wait> wait_for_room;
};

}  // namespace tensorway::rpc::detail
