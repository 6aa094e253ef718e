#include "send_budget.h"

#include "tensorway/detail/engine_core.h"

#include <fmt/format.h>

namespace tensorway::rpc::detail {

Future<void> RequestBudget::room(const OutgoingMessage& message, Timeout timeout, const std::string& peer) {
  const auto account = message.private_bytes == 0 ? accounts_.end() : accounts_.find(key_of(message));
  if (account == accounts_.end() || account->second.bytes < limit_) return {};
  return account->second.waiters.join(timeout, [peer] {
    return fmt::format(
        "RPC ran for more than its time-out: worker \"{}\" has not taken the arguments of earlier calls "
        "(max_queued_bytes); nothing was sent",
        peer);
  });
}

void RequestBudget::charge(const OutgoingMessage& message, const Future<void>& released) {
  const std::size_t bytes = message.private_bytes;
  if (bytes == 0 || released.done()) return;
  const auto entry = accounts_.try_emplace(key_of(message), engine_).first;
  entry->second.bytes += bytes;
  when_done(engine_, released, [self = shared_from_this(), entry, bytes] {
    Account& account = entry->second;
    account.bytes -= bytes;
    while (account.bytes < self->limit_ && !account.waiters.empty()) account.waiters.take_first().succeed();
    if (account.bytes == 0) self->accounts_.erase(entry);
  });
}

void ResponseBudget::charge(std::size_t bytes, const Future<void>& released, std::shared_ptr<void> agent) {
  if (bytes == 0 || released.done()) return;
  const bool over = bytes_ >= limit_;
  over ? ++over_ : bytes_ += bytes;
  update_handlers();
  when_done(engine_, released, [this, agent = std::move(agent), bytes, over] {
    over ? --over_ : bytes_ -= bytes;
    update_handlers();
  });
}

void ResponseBudget::update_handlers() {
  tensorway::detail::EngineCore::of(engine_).set_limit(Engine::Queue::kHandlers,
                                                       handler_threads_ - std::min(over_, handler_threads_));
}

}  // namespace tensorway::rpc::detail
