#include "tensorway/rpc/reference.h"

#include <fmt/format.h>

#include "agent_core.h"
#include "tensorway/detail/handle.h"

namespace tensorway::rpc {
namespace {

using tensorway::detail::alive;

/// Under the lock.
detail::OwnedValue& require_owned_value(const detail::ReferenceHandle& handle) {
  if (!handle.record->owned)
    throw InvalidArgument(fmt::format("only its owner, worker \"{}\", has the value", handle.owner.name));
  return handle.core.references().owned_value_of(handle.record);
}

}  // namespace

const ReferenceId& Reference::id() const { return alive(handle_).record->id; }
std::uint64_t Reference::fork() const { return alive(handle_).record->fork; }

const WorkerInfo& Reference::owner() const {
  const detail::ReferenceHandle& handle = alive(handle_);
  if (!handle.owner.url.empty()) return handle.owner;
  // The owner was unknown when the reference arrived, and may have joined since.
  const Engine::Lock lock(handle.core.engine());
  return handle.core.references().info_of(handle.record->owner);
}

bool Reference::is_owner() const { return alive(handle_).record->owned; }
Agent& Reference::agent() const { return alive(handle_).agent; }

bool Reference::confirmed() const {
  const Engine::Lock lock(alive(handle_).core.engine());
  return handle_->record->state == detail::Record::State::kConfirmed;
}

Failure Reference::failure() const {
  const Engine::Lock lock(alive(handle_).core.engine());
  return handle_->record->failure;
}

Future<SharedValue> Reference::value() const {
  const Engine::Lock lock(alive(handle_).core.engine());
  detail::OwnedValue& owned_value = require_owned_value(*handle_);
  Future<SharedValue> value = owned_value.value;
  if (const std::shared_ptr<detail::IncomingRequest> creation =
          value.done() ? nullptr : owned_value.creation.lock()) {
    handle_->core.engine().dispose(creation);
    creation->link->dispatcher().prioritize(creation);
  }
  return value;
}

void Reference::set_value(std::shared_ptr<Value> value) const {
  const Engine::Lock lock(alive(handle_).core.engine());
  require_owned_value(*handle_).promise.succeed(std::move(value));
}

void Reference::set_failure(const Error& error) const {
  const Engine::Lock lock(alive(handle_).core.engine());
  require_owned_value(*handle_).promise.fail(error);
}

}  // namespace tensorway::rpc
