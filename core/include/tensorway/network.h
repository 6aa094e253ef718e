#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace tensorway {

class Config;

/// SCHEME://ADDRESS, where the scheme names a transport. A plain value.
struct Url {
  /// Never fails: the parts that `text` lacks are empty.
  static Url parse(std::string_view text);
  /// SCHEME://HOST:PORT, with brackets around an IPv6 address. Port 0 lets a listener pick one.
  static Url of(std::string_view scheme, std::string_view host, int port = 0);

  [[nodiscard]] std::string text() const { return scheme + "://" + address; }

  std::string scheme{};
  std::string address{};
  /// Set only if the address is HOST:PORT. The host has no brackets.
  std::string host{};
  std::uint16_t port = 0;
};

/// The numeric address of a network interface, IPv4 if it has one. Throws `InvalidArgument`, listing the
/// interfaces that exist.
std::string interface_address(std::string_view interface);

/// The network interface that has this numeric address. Empty if none in this network namespace has.
std::string interface_with(std::string_view address);

/// Where to listen if no URL says so: the address of the configured interface, else loopback.
std::string default_host(const Config& config);

/// The numeric address from which this machine reaches `host`. Sends nothing to it. Throws `InvalidArgument`.
std::string address_towards(std::string_view host);

inline std::string tcp_url(std::string_view host, int port = 0) { return Url::of("tcp", host, port).text(); }

/// Whether connections to and from tcp:// URLs use TLS: they do if `transports` lists tls, and not tcp.
bool encrypts_tcp_urls(const Config& config);
/// Whether `transports` lists tls, and any of its files is configured.
bool uses_certificates(const Config& config);

/// The URL of a free port of `host`. It is tls:// if `config` prefers tls to tcp and has either certificates
/// or tcp too; else tcp://.
std::string listen_url(const Config& config, std::string_view host);

}  // namespace tensorway
