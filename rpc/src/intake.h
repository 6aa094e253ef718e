#pragma once

#include <array>
#include <optional>
#include <variant>

#include "packing.h"
#include "tensorway/rpc/agent.h"

namespace tensorway::rpc::detail {

class Link;
struct Received;

using AnyHandler = std::variant<Handler, AsyncHandler, OneWayHandler>;

/// A request or one-way message, from its descriptor until its answer. Owned by the progress lock until its
/// handler starts.
struct Request {
  std::shared_ptr<Link> link;
  std::shared_ptr<Incoming> incoming;
  Header header;
  std::shared_ptr<const AnyHandler> handler;
  /// Filled early only if it has bulk buffers.
  std::optional<Message> message;
  /// Null if it has no references.
  std::shared_ptr<Received> received;
  DeviceMap response_map;
  Failure failure;
  /// Of its buffers and its references.
  int missing = 1;
  /// It has been answered, and only passes through the queues.
  bool cancelled = false;
};

/// Takes one pipe's requests to their handlers: fetches bulk buffers as far ahead as the receive window
/// allows, waits for references to settle, and keeps lanes in order. Owned by the progress lock.
class Intake {
 public:
  explicit Intake(Link& link) : link_(link) {}

  void add(std::shared_ptr<Incoming> incoming, const Header& header, std::shared_ptr<Received> received);
  /// Whether the request was yet to start, and now never will.
  bool cancel(MessageId id);

  /// The epoch of the handler that this thread runs for `agent`, if any.
  static std::optional<Epoch> running_epoch(const AgentCore& agent);

 private:
  struct Window {
    Deque<std::shared_ptr<Request>> waiting;
    /// Fetched, or being fetched, but not dispatched.
    std::size_t bytes = 0;
  };

  struct LaneQueue {
    Deque<std::shared_ptr<Request>> requests;
    bool running = false;
    Window window;
    /// A message was lost and its sender may never know, so no later one must run.
    Failure broken;
  };

  Window& window_of(const Request& request);
  void admit(Window& window);
  void on_part_ready(const std::shared_ptr<Request>& request);
  void advance_lane(Lane lane);
  void dispatch(std::shared_ptr<Request> request);

  // On a handler thread, without the lock.
  void run(const std::shared_ptr<Request>& request);
  /// Gives the reason if the handler could not be run.
  Failure invoke(const std::shared_ptr<Request>& request, const AnyHandler& handler);

  Link& link_;
  /// Beside each lane's: for small messages, large ones, and nested calls, so that none waits for another
  /// kind.
  std::array<Window, 3> windows_;
  Map<Lane, LaneQueue> lanes_;
  Map<MessageId, std::weak_ptr<Request>> unstarted_;
};

}  // namespace tensorway::rpc::detail
