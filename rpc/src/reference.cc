#include "tensorway/rpc/reference.h"

#include <fmt/format.h>

#include "agent_core.h"
#include "tensorway/detail/handle.h"

namespace tensorway::rpc {
namespace {

using tensorway::detail::alive;

/// Under the lock.
detail::Slot& owned_slot(const detail::Anchor& anchor) {
  if (!anchor.record->owned)
    throw InvalidArgument(fmt::format("only its owner, worker \"{}\", has the value", anchor.owner.name));
  return anchor.core.references().slot_of(anchor.record);
}

}  // namespace

const ReferenceId& Reference::id() const { return alive(anchor_).record->id; }
std::uint64_t Reference::fork() const { return alive(anchor_).record->fork; }

const WorkerInfo& Reference::owner() const {
  const detail::Anchor& anchor = alive(anchor_);
  if (!anchor.owner.url.empty()) return anchor.owner;
  // It was unknown when the reference came.
  const Engine::Lock lock(anchor.core.engine());
  return anchor.core.references().info_of(anchor.record->owner);
}

bool Reference::is_owner() const { return alive(anchor_).record->owned; }
Agent& Reference::agent() const { return alive(anchor_).agent; }

bool Reference::confirmed() const {
  const Engine::Lock lock(alive(anchor_).core.engine());
  return anchor_->record->state == detail::Record::State::kConfirmed;
}

Failure Reference::failure() const {
  const Engine::Lock lock(alive(anchor_).core.engine());
  return anchor_->record->failure;
}

Future<SharedValue> Reference::value() const {
  const Engine::Lock lock(alive(anchor_).core.engine());
  detail::Slot& slot = owned_slot(*anchor_);
  Future<SharedValue> value = slot.value;
  if (const std::shared_ptr<detail::Request> creation = value.done() ? nullptr : slot.creation.lock()) {
    anchor_->core.engine().dispose(creation);
    creation->link->intake().hasten(creation);
  }
  return value;
}

void Reference::set_value(std::shared_ptr<Value> value) const {
  const Engine::Lock lock(alive(anchor_).core.engine());
  owned_slot(*anchor_).promise.succeed(std::move(value));
}

void Reference::set_failure(const Error& error) const {
  const Engine::Lock lock(alive(anchor_).core.engine());
  owned_slot(*anchor_).promise.fail(error);
}

}  // namespace tensorway::rpc
