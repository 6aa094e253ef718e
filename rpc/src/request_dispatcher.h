#pragma once

#include <array>

#include "references/ledger.h"
#include "turn.h"

namespace tensorway::rpc::detail {

/// Takes one pipe's requests to their handlers: receives bulk buffers as far ahead as the receive window
/// allows, waits for references to settle, and keeps lanes in order. Owned by the progress lock.
///
/// A caller's calls to one actor are a lane. The first request of that lane asks for the actor's `Turn` once
/// it has arrived whole, so a slow sender holds up no other caller.
class RequestDispatcher final {
 public:
  using Requests = Map<MessageId, std::weak_ptr<IncomingRequest>>;

  explicit RequestDispatcher(Link& link) : link_(link) {}

  static const RequestPtr& request_of(const Responder& responder) { return responder.request_; }

  /// Throws `InvalidMessage`.
  void add(std::shared_ptr<Incoming> incoming, const Header& header,
           std::shared_ptr<ReceivedReferences> received);
  /// The requests that are not `finished`.
  [[nodiscard]] const Requests& requests() const { return requests_; }
  /// Null if there is none. It lasts until the lock is released.
  RequestPtr find(MessageId id);

  /// Handles `kCancel`. Returns false if the request has started, and cannot be abandoned.
  bool cancel(MessageId id);
  /// Handles `kExpired`.
  void expire(MessageId id);
  /// Answers with `reason`, for a request that has not started or is resumable. It never starts, or is told
  /// to stop.
  void abandon(const RequestPtr& request, const Error& reason);
  /// The part of that for a resumable request that has been answered with an error.
  void mark_abandoned(IncomingRequest& request);
  void on_closed();
  void on_caller_lost(const RequestPtr& request);
  /// Call this when the handler has answered.
  void finish(IncomingRequest& request);

  /// As `ResumableCall::send_item`.
  Future<void> room_for_item(const RequestPtr& request);
  /// Handles `kStreamCredit`. Throws `InvalidMessage`.
  void on_stream_credit(MessageId id, const StreamCredit& credit);

  /// Marks the request as `awaited`, because a thread waits for a value that it creates. Otherwise it could
  /// queue behind the very handlers that wait for it.
  void prioritize(const RequestPtr& request);
  /// Starts to receive the window's waiting requests, for as long as it and its budget have room.
  void fetch_waiting(Window& window);

 private:
  struct LaneQueue {
    List<RequestPtr> requests;
    /// The request that has left `requests` for its handler.
    std::weak_ptr<IncomingRequest> head;
    bool running = false;
    Window window;
    /// An actor's lane keeps the budget of its window alive.
    std::shared_ptr<Turn> actor;
    /// Set when a message was lost and its sender may never know. Then no later message of the lane runs.
    Failure broken;
  };

  /// Ties a method or constructor to its actor's turn, and gives the actor's record. Null for other requests.
  RecordPtr join_actor(const RequestPtr& request, const CallDetails& details);
  void await_arguments(const RequestPtr& request);
  /// Discards the buffers of a request that has been abandoned before it started.
  void drop_unstarted(const RequestPtr& request, const Error& reason);
  void leave_actor_lane(const RequestPtr& request);
  /// How far the request has got, in words for the caller's time-out error.
  std::string state_of(const IncomingRequest& request);
  void end_wait_for_room(IncomingRequest& request);
  void mark_awaited(const RequestPtr& request);
  /// Fails the values that request `id` was to create, as that of `remote` does.
  void fail_creations(MessageId id, const Error& reason);
  [[nodiscard]] ReceiveBudget::Kind kind_of(const IncomingRequest& request) const;
  void enter_window(const RequestPtr& request);
  /// Returns the request's bytes to its window and to that window's budget.
  void leave_window(IncomingRequest& request);
  /// Counts down `parts_missing`, and dispatches the request at zero, or lets its lane do so.
  void on_part_ready(const RequestPtr& request);
  void advance_lane(const LaneId& lane);
  void dispatch(RequestPtr request);

  // On a handler thread, without the lock.
  void run(const RequestPtr& request);
  /// Gives the reason if the handler could not be run.
  Failure invoke(const RequestPtr& request, const AnyHandler& handler);

  Link& link_;
  /// The windows of requests without a lane, by `ReceiveBudget::Kind`.
  std::array<Window, 3> windows_;
  Map<LaneId, LaneQueue> lanes_;
  Requests requests_;
  /// The values that unanswered requests are to create.
  Map<MessageId, Vector<RecordPtr>> creating_;
};

}  // namespace tensorway::rpc::detail
