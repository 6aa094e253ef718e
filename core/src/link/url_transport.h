#pragma once

#include "tensorway/backend/transport.h"
#include "tensorway/network.h"

// Which transport carries the first connection to a URL. Each end decides from its own configuration and its
// own kernel, and never from what it receives, so nobody on the network can turn encryption off.
//
// A listener at tcp://HOST:PORT also listens on a shm address that is derived from the URL: its local alias.
// Diallers on the same host try that first, and so need no TLS. A loopback address would not do as a sign of
// the same host, because a tunnel or proxy may listen there.

namespace tensorway::detail {

class ContextCore;

/// The transport that the scheme names, but tls for tcp:// if `encrypts_tcp_urls`. Throws `InvalidArgument`.
const Transport& transport_for(const ContextCore& context, std::string_view url);

struct LocalAlias {
  const Transport* transport = nullptr;
  std::string address;
  /// One of these is set, unless there is no alias.
  std::unique_ptr<Acceptor> acceptor;
  std::unique_ptr<Connection> connection;
};

/// For a listener that is bound to `url`. Without the lock.
LocalAlias listen_on_alias(const ContextCore& context, const Url& url);
/// Connects only to a listener of the same user. Under the lock.
LocalAlias dial_alias(const ContextCore& context, const Url& url);

}  // namespace tensorway::detail
