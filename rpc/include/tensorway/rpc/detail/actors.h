#pragma once

#include <optional>
#include <string_view>

#include "tensorway/rpc/agent.h"

// Making and naming actors. Any thread may use these.

namespace tensorway::rpc::detail {

/// As `Agent::reserve`, for an actor. The call that creates it has the role `kConstructor`.
Reference reserve_actor(Agent& agent, WorkerId owner);

/// The actor whose method or constructor this thread is running, if any reference to it is left.
std::optional<Reference> current_actor(Agent& agent);

/// The actor that this worker keeps under `name`, if any.
std::optional<Reference> find_actor(Agent& agent, std::string_view name);
/// Stops keeping it, and returns whether there was one.
bool release_actor(Agent& agent, std::string_view name);

/// Waits until the owner's agent has seen the call that creates `actor`, but not for a handler. From then on
/// any worker can find it. Throws `InvalidArgument` if another actor has the name, and as a call does.
void confirm_actor_name(const Reference& actor, std::string_view name, Timeout timeout, InterruptCheck check);

}  // namespace tensorway::rpc::detail
