#include "slow_handlers.h"

#include "agent_core.h"

namespace tensorway::rpc::detail {
namespace {

/// A handler is slow once it has run from one tick to the next.
constexpr std::chrono::milliseconds kSlowHandlerTick{50};
/// Bounds the threads.
constexpr std::size_t kMostExtraHandlers = 512;

}  // namespace

SlowHandlers::Ticket SlowHandlers::enter() {
  running_.emplace_hint(running_.end(), ++last_ticket_, false);
  if (timer_.serial == 0 && !agent_.closed()) {
    last_before_tick_ = last_ticket_;
    timer_ = agent_.engine().start_timer(kSlowHandlerTick, [this] { on_tick(); });
  }
  return last_ticket_;
}

void SlowHandlers::leave(Ticket ticket) {
  if (!running_.extract(ticket).mapped()) return;
  --slow_;
  update_limit();
}

void SlowHandlers::close() { agent_.engine().cancel_timer(timer_); }

void SlowHandlers::on_tick() {
  for (auto& [ticket, slow] : running_) {
    if (ticket <= last_before_tick_ && !std::exchange(slow, true)) ++slow_;
  }
  update_limit();
  last_before_tick_ = last_ticket_;
  timer_ = {};
  if (slow_ < running_.size()) timer_ = agent_.engine().start_timer(kSlowHandlerTick, [this] { on_tick(); });
}

void SlowHandlers::update_limit() {
  agent_.response_budget().set_extra_handlers(std::min(slow_, kMostExtraHandlers));
}

}  // namespace tensorway::rpc::detail
