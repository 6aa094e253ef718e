#pragma once

#include <string>
#include <string_view>

#include "tensorway/rpc/agent.h"

// What each worker of a group is doing, as JSON. docs/status.md lists its keys. Agents answer without a
// handler, so it works while all of those are busy. A worker that has not answered within `timeout` is listed
// as silent.

namespace tensorway::rpc {

std::string group_status(const Agent& agent, Clock::duration timeout, InterruptCheck check = nullptr);

/// The same from outside the group, through the worker that listens at `url`. If `config` has no secret, the
/// user's key stands in, also where the workers have derived their secret from it. Throws as
/// `Pipe::connected` does, or `TimedOut` if that worker is silent.
std::string group_status(std::string_view url, Registry registry, Config config, Clock::duration timeout);

/// The JSON as text for a terminal, in which control characters are escaped.
std::string format_status(std::string_view json);

}  // namespace tensorway::rpc
