#pragma once

#include <string>
#include <string_view>

namespace tensorway {

class Config;

/// The numeric address of a network interface, IPv4 if it has one. Throws `InvalidArgument`, listing the
/// interfaces that exist.
std::string interface_address(std::string_view interface);

/// The numeric address from which this machine reaches `host`. Sends nothing to it. Throws `InvalidArgument`.
std::string address_towards(std::string_view host);

/// "tcp://host:port", with brackets around an IPv6 address. Port 0 lets a listener pick one.
std::string tcp_url(std::string_view host, int port = 0);

/// The URL of a free port of `host`: "tls://host:0" if `config` prefers tls to tcp, else "tcp://host:0".
std::string listen_url(const Config& config, std::string_view host);

}  // namespace tensorway
