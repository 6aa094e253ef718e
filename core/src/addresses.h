#pragma once

#include <netdb.h>

#include <vector>

#include "tensorway/backend/io.h"

namespace tensorway::detail {

addrinfo stream_hints(int flags);
std::vector<SocketAddress> addresses_in(const addrinfo* list);

}  // namespace tensorway::detail
