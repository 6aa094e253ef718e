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

/// One pipe's requests of one kind, or of one lane, that have buffers to fetch. Owned by the progress lock.
struct Window {
  List<std::shared_ptr<IncomingRequest>> waiting;
  /// Fetched, or being fetched, but not dispatched.
  std::size_t bytes = 0;
};

/// A request or one-way message, from its descriptor until its answer. Owned by the progress lock until its
/// handler starts.
struct IncomingRequest {
  std::shared_ptr<Link> link;
  std::shared_ptr<Incoming> incoming;
  Header header;
  std::shared_ptr<const AnyHandler> handler;
  /// Filled early only if it has bulk buffers.
  std::optional<Message> message;
  /// Null if it has no references.
  std::shared_ptr<ReceivedReferences> received;
  DeviceMap response_map;
  Failure failure;
  /// Of its buffers and its references.
  int parts_missing = 1;
  /// It has been answered, and only passes through the queues.
  bool cancelled = false;
  /// Its caller has timed out, and it `kRunsLate`.
  bool expired = false;
  /// A handler, here or on a peer, may be waiting for it.
  bool awaited = false;

  /// Of one that has bulk buffers. `window` is set from `kWaiting` on, and `kind` from `kFetched` on.
  enum class Bulk : std::uint8_t { kNone, kAnnounced, kWaiting, kFetched };
  Bulk bulk = Bulk::kNone;
  Window* window = nullptr;
  List<std::shared_ptr<IncomingRequest>>::iterator position;
  ReceiveBudget::Kind kind{};
  /// Whether the sender has started its transfers.
  bool sender_ready = false;

  bool dispatched = false;
  bool started = false;
};

/// Takes one pipe's requests to their handlers: fetches bulk buffers as far ahead as the receive window
/// allows, waits for references to settle, and keeps lanes in order. Owned by the progress lock.
class RequestDispatcher final : ReceiveBudget::Waiter {
 public:
  explicit RequestDispatcher(Link& link) : link_(link) {}

  void add(std::shared_ptr<Incoming> incoming, const Header& header,
           std::shared_ptr<ReceivedReferences> received);
  /// Whether the request was yet to start, and now never will.
  bool cancel(MessageId id);
  /// Its caller has timed out.
  void expire(MessageId id);
  void on_answered(MessageId id);
  /// A value that the request is to create is wanted. So it must not queue behind those that wait for that.
  void prioritize(const std::shared_ptr<IncomingRequest>& request);

  /// The epoch of the handler that this thread runs for `agent`, if any.
  static std::optional<Epoch> running_epoch(const AgentCore& agent);

 private:
  struct LaneQueue {
    Deque<std::shared_ptr<IncomingRequest>> requests;
    /// The one that has been dispatched, and is no longer among them.
    std::weak_ptr<IncomingRequest> head;
    bool running = false;
    Window window;
    /// A message was lost and its sender may never know, so no later one must run.
    Failure broken;
  };

  /// Answers a request that is yet to start with `reason`, and lets it pass through the queues empty.
  void drop_unstarted(const std::shared_ptr<IncomingRequest>& request, const Error& reason);
  void mark_awaited(const std::shared_ptr<IncomingRequest>& request);
  void fail_creations(MessageId id, const Error& reason);
  [[nodiscard]] ReceiveBudget::Kind kind_of(const IncomingRequest& request) const;
  void enter_window(const std::shared_ptr<IncomingRequest>& request);
  /// Gives back what it has of its window and of the budget.
  void leave_window(IncomingRequest& request);
  void fetch_waiting(Window& window);
  void on_turn(ReceiveBudget::Kind kind) override;
  void on_part_ready(const std::shared_ptr<IncomingRequest>& request);
  void advance_lane(Lane lane);
  void dispatch(std::shared_ptr<IncomingRequest> request);

  // On a handler thread, without the lock.
  void run(const std::shared_ptr<IncomingRequest>& request);
  /// Gives the reason if the handler could not be run.
  Failure invoke(const std::shared_ptr<IncomingRequest>& request, const AnyHandler& handler);

  Link& link_;
  /// Beside each lane's: for the first three kinds of the budget.
  std::array<Window, 3> windows_;
  Map<Lane, LaneQueue> lanes_;
  Map<MessageId, std::weak_ptr<IncomingRequest>> unstarted_;
  /// The values that unanswered requests are to create.
  Map<MessageId, Vector<RecordPtr>> creating_;
  /// The requests in all windows' lists. They keep this alive for its turns at the budget.
  std::size_t waiting_ = 0;
};

}  // namespace tensorway::rpc::detail
