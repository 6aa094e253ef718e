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

Future<void> RequestBudget::room_for_method(const ReferenceId& actor, Timeout timeout,
                                            const std::string& peer) {
  const auto account = actors_.find(actor);
  if (account == actors_.end() || (account->second.calls < call_limit_ && account->second.bytes < limit_))
    return {};
  return account->second.waiters.join(timeout, [peer] {
    return fmt::format(
        "RPC ran for more than its time-out: an actor on worker \"{}\" has not started earlier calls "
        "(max_queued_messages, max_queued_bytes); nothing was sent",
        peer);
  });
}

void RequestBudget::begin_method(const ReferenceId& actor, std::size_t bytes, MessageId call) {
  Account& account = actors_.try_emplace(actor, engine_).first->second;
  ++account.calls;
  account.last_call = call;
  account.bytes += bytes;
}

std::size_t RequestBudget::queued_calls(const ReferenceId& actor) const {
  const auto account = actors_.find(actor);
  return account != actors_.end() ? account->second.calls : 0;
}

MessageId RequestBudget::last_method(const ReferenceId& actor) const {
  const auto account = actors_.find(actor);
  return account != actors_.end() ? account->second.last_call : 0;
}

void RequestBudget::end_method(const ReferenceId& actor, std::size_t bytes) {
  const auto entry = actors_.find(actor);
  Account& account = entry->second;
  --account.calls;
  account.bytes -= bytes;
  while (account.calls < call_limit_ && account.bytes < limit_ && !account.waiters.empty())
    account.waiters.take_first().succeed();
  if (account.calls == 0) actors_.erase(entry);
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

void ResponseBudget::set_extra_handlers(std::size_t count) {
  extra_handlers_ = count;
  update_handlers();
}

void ResponseBudget::update_handlers() {
  const std::size_t handlers = handler_threads_ + extra_handlers_;
  tensorway::detail::EngineCore::of(engine_).set_limit(Engine::Queue::kHandlers,
                                                       handlers - std::min(over_, handlers));
}

}  // namespace tensorway::rpc::detail
