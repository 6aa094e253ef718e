#pragma once

#include "protocol.h"

namespace tensorway::rpc::detail {

// A newcomer to an open group asks each member that it hears of for the others. A member admits it before
// answering, so of two newcomers that ask the same member, the second hears of the first.

/// `Agent::introduce`. Takes the lock as needed.
void introduce(AgentCore& agent, const std::vector<std::string>& urls, Timeout timeout, InterruptCheck check);

/// The answer to `kMembers`. Under the lock.
WireWriter list_members(AgentCore& agent);

}  // namespace tensorway::rpc::detail
