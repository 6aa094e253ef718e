#include "actor_names.h"

#include <fmt/format.h>

#include "agent_core.h"
#include "tensorway/rpc/detail/actors.h"
#include "tensorway/rpc/detail/resumable_call.h"

namespace tensorway::rpc::detail {

bool ActorNames::claim(std::string_view name, const RecordPtr& actor) {
  if (const Reference* holder = find(name)) {
    const Future<SharedValue>& value =
        agent_.references().owned_value_of(ReferenceManager::handle_of(*holder).record).value;
    if (!value.done() || !(value.failure() || value.get()->is_error())) return false;
    release(name);
  }
  table_.emplace(name, agent_.references().hold(actor));
  return true;
}

const Reference* ActorNames::find(std::string_view name) const {
  const auto found = table_.find(name);
  return found == table_.end() ? nullptr : &found->second;
}

bool ActorNames::release(std::string_view name) {
  const auto found = table_.find(name);
  if (found == table_.end()) return false;
  // This may be the last reference, and the actor's destructor is the user's code.
  agent_.engine().post(Engine::Queue::kCallbacks, [last = std::move(found->second)] {});
  table_.erase(found);
  return true;
}

void ActorNames::close() {
  while (!table_.empty()) release(std::string(table_.begin()->first));
}

Error name_taken(std::string_view name, std::string_view worker) {
  return InvalidArgument(
      fmt::format("worker \"{}\" has an actor named \"{}\" already; get that one, or release it first",
                  worker, printable(name)));
}

Reference reserve_actor(Agent& agent, WorkerId owner) {
  return AgentCore::of(agent).reserve(owner, /*actor=*/true);
}

std::optional<Reference> current_actor(Agent& agent) {
  AgentCore& core = AgentCore::of(agent);
  const RequestPtr& request = CallScope::current(core);
  if (!request || !request->actor) return std::nullopt;
  const Engine::Lock lock(core.engine());
  const RecordPtr record = request->actor_record.lock();
  core.engine().dispose(record);
  if (!record || (record->holds == 0 && record->users.empty())) return std::nullopt;
  return core.references().hold(record);
}

std::optional<Reference> find_actor(Agent& agent, std::string_view name) {
  AgentCore& core = AgentCore::of(agent);
  const Engine::Lock lock(core.engine());
  const Reference* actor = core.actor_names().find(name);
  return actor != nullptr ? std::optional(*actor) : std::nullopt;
}

bool release_actor(Agent& agent, std::string_view name) {
  AgentCore& core = AgentCore::of(agent);
  const Engine::Lock lock(core.engine());
  return core.actor_names().release(name);
}

void confirm_actor_name(const Reference& actor, std::string_view name, Timeout timeout,
                        InterruptCheck check) {
  AgentCore& core = AgentCore::of(actor.agent());
  const WorkerInfo& owner = actor.owner();
  Peer& peer = core.worker_table().at(owner.id);
  Future<Message> answer;
  {
    const Engine::Lock lock(core.engine());
    answer = core.call_control(peer, {.type = kFindActor}, std::as_bytes(std::span(name)), timeout);
  }
  answer.wait(check);
  const std::string& holder = answer.get().payload;
  if (!holder.empty() && holder != chars_of(bytes_of(actor.id()))) name_taken(name, owner.name).raise();
}

}  // namespace tensorway::rpc::detail
