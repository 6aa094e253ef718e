#pragma once

#include "incoming_request.h"

namespace tensorway::rpc::detail {

/// The right to run, which one call has at a time: on an actor, or on the worker's event loop. Calls get it
/// in the order in which they ask, and no thread waits for it. Owned by the progress lock.
class Turn {
 public:
  /// While an actor is `unmade`, only its constructor may have the turn, and never passes it on.
  Turn(Engine& engine, std::size_t receive_window, bool unmade)
      : budget(receive_window), engine_(engine), unmade_(unmade) {}

  /// Null if nobody has the turn.
  [[nodiscard]] const RequestPtr& holder() const { return holder_; }
  [[nodiscard]] bool is_held_by(const IncomingRequest& request) const { return holder_.get() == &request; }
  [[nodiscard]] bool is_awaited_by(const IncomingRequest& request) const {
    return places_.contains(&request);
  }

  /// Returns true if `request` has the turn now. Otherwise calls `on_granted` under the lock once it has.
  bool take(const RequestPtr& request, Task on_granted);
  /// Passes the turn on if `request` has it, and else takes `request` out of the line.
  void leave(const IncomingRequest& request);
  void on_constructor_arrived(RequestPtr constructor);
  /// The actor's value has been made, or has failed.
  void on_made();

  /// The constructor's name, which stands for the actor in messages.
  FunctionName label;
  /// An actor has a budget of its own, so that the arguments that wait for it hold up no other call.
  ReceiveBudget budget;
  /// How many unfinished calls need the turn, and how many unstarted ones are `IncomingRequest::awaited`.
  std::size_t calls = 0;
  std::size_t awaited = 0;

 private:
  struct Entry {
    RequestPtr request;
    Task on_granted;
  };

  /// Gives the turn to the next in line.
  void pass();

  Engine& engine_;
  bool unmade_;
  RequestPtr holder_;
  List<Entry> line_;
  Map<const IncomingRequest*, List<Entry>::iterator> places_;
};

}  // namespace tensorway::rpc::detail
