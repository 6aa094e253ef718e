#pragma once

#include "tensorway/backend/process.h"
#include "tensorway/backend/transport.h"

namespace tensorway::transports {

/// These give a non-blocking stream socket, or an empty `Fd` with `errno` set.
Fd stream_socket(int family);
Fd listening_socket(const SocketAddress& address);

using MakeConnection = std::function<std::unique_ptr<Connection>(Engine& engine, Fd accepted)>;
std::unique_ptr<Acceptor> make_acceptor(Fd listening, std::string address, MakeConnection make_connection);

}  // namespace tensorway::transports
