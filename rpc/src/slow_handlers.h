#pragma once

#include "protocol.h"

namespace tensorway::rpc::detail {

/// Keeps slow actors and generators from using up `AgentOptions::handler_threads`: each that has been on a
/// thread for a while lets one more handler run. Owned by the progress lock.
class SlowHandlers {
 public:
  /// Never zero.
  using Ticket = std::uint64_t;

  explicit SlowHandlers(AgentCore& agent) : agent_(agent) {}

  /// Call these around each method, constructor or run of a generator.
  Ticket enter();
  void leave(Ticket ticket);
  void close();

 private:
  void on_tick();
  void update_limit();

  AgentCore& agent_;
  Ticket last_ticket_ = 0;
  /// `last_ticket_` at the previous tick.
  Ticket last_before_tick_ = 0;
  /// Those that are running, and whether each counts as slow.
  Map<Ticket, bool> running_;
  std::size_t slow_ = 0;
  Engine::TimerId timer_;
};

}  // namespace tensorway::rpc::detail
