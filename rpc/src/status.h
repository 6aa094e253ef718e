#pragma once

#include "protocol.h"

namespace tensorway::rpc::detail {

class Link;

/// Answers `kStatus` or `kGroupStatus`, on a thread that is neither a handler's nor a callback's. Call this
/// under the lock. Throws `InvalidMessage`.
void serve_status(std::shared_ptr<Link> link, const Header& header, Bytes metadata);

}  // namespace tensorway::rpc::detail
