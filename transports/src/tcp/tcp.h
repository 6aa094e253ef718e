#pragma once

#include "tensorway/backend/transport.h"

namespace tensorway::transports {

struct HostAndPort {
  std::string host;
  std::uint16_t port = 0;
};

/// Reads "HOST:PORT". Throws `InvalidArgument`, which shows it as a URL of `scheme`.
HostAndPort split_address(std::string_view scheme, std::string_view address);

/// The tcp transport under the name of one that is built on it, so that errors show the user's own URL.
std::shared_ptr<const Transport> tcp_named(std::string_view scheme);

}  // namespace tensorway::transports
