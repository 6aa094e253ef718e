#include "tensorway/network.h"

#include <fmt/format.h>
#include <ifaddrs.h>
#include <netinet/in.h>

#include <algorithm>
#include <cstring>
#include <set>

#include "addresses.h"
#include "tensorway/backend/process.h"

namespace tensorway {
namespace {

SocketAddress copy_of(const sockaddr* address) {
  SocketAddress copy;
  copy.size = address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  std::memcpy(&copy.storage, address, copy.size);
  return copy;
}

/// With `AI_NUMERICHOST`, a failure gives no addresses. Otherwise it throws.
std::vector<SocketAddress> look_up(const std::string& host, int port, int flags) {
  const addrinfo hints = detail::stream_hints(flags);
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (status != 0 && flags != AI_NUMERICHOST)
    throw InvalidArgument(fmt::format("cannot resolve \"{}\": {}", host, gai_strerror(status)));
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> owner(found, freeaddrinfo);
  return detail::addresses_in(found);
}

/// Each IP address of this network namespace, with the name of its interface.
std::vector<std::pair<std::string, SocketAddress>> list_interfaces() {
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0)
    throw InvalidArgument("cannot list network interfaces: " + describe_errno(errno));
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(list, freeifaddrs);
  std::vector<std::pair<std::string, SocketAddress>> all;
  for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if (family == AF_INET || family == AF_INET6) all.emplace_back(entry->ifa_name, copy_of(entry->ifa_addr));
  }
  return all;
}

}  // namespace

addrinfo detail::stream_hints(int flags) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = flags | AI_NUMERICSERV;
  return hints;
}

std::vector<SocketAddress> detail::addresses_in(const addrinfo* list) {
  std::vector<SocketAddress> addresses;
  for (; list != nullptr; list = list->ai_next) addresses.push_back(copy_of(list->ai_addr));
  return addresses;
}

std::string SocketAddress::host() const {
  std::array<char, NI_MAXHOST> text{};
  getnameinfo(get(), size, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

int SocketAddress::port() const {
  return ntohs(storage.ss_family == AF_INET ? reinterpret_cast<const sockaddr_in&>(storage).sin_port
                                            : reinterpret_cast<const sockaddr_in6&>(storage).sin6_port);
}

bool SocketAddress::is_loopback() const {
  const std::string text = host();
  return text == "::1" || text.starts_with("127.") || text.starts_with("::ffff:127.");
}

std::vector<SocketAddress> parse_address(const std::string& host, int port) {
  return look_up(host, port, AI_NUMERICHOST);
}

std::vector<SocketAddress> resolve_now(const std::string& host, int port) { return look_up(host, port, 0); }

std::string interface_address(std::string_view interface) {
  std::set<std::string> names;
  std::string ipv6;
  for (const auto& [name, address] : list_interfaces()) {
    names.insert(name);
    if (name != interface) continue;
    if (address.storage.ss_family == AF_INET) return address.host();
    // A link-local address, which has a "%zone", is the last resort.
    if (ipv6.empty() || ipv6.find('%') != std::string::npos) ipv6 = address.host();
  }
  if (!ipv6.empty()) return ipv6;
  throw InvalidArgument(fmt::format("no network interface \"{}\" has an address here; valid interfaces: {}",
                                    interface, fmt::join(names, ", ")));
}

std::string interface_with(std::string_view address) {
  for (const auto& [name, own] : list_interfaces()) {
    if (own.host() == address) return name;
  }
  return {};
}

std::string default_host(const Config& config) {
  return config.interface.empty() ? "127.0.0.1" : interface_address(config.interface);
}

std::string address_towards(std::string_view host) {
  constexpr int kAnyPort = 9;
  int code = 0;
  for (const SocketAddress& remote : resolve_now(std::string(host), kAnyPort)) {
    // Connecting a datagram socket only consults the routing table.
    const Fd probe = Fd::open([&] { return socket(remote.storage.ss_family, SOCK_DGRAM | SOCK_CLOEXEC, 0); });
    SocketAddress local{.size = sizeof local.storage};
    if (probe && connect(probe.get(), remote.get(), remote.size) == 0 &&
        getsockname(probe.get(), reinterpret_cast<sockaddr*>(&local.storage), &local.size) == 0) {
      return local.host();
    }
    code = errno;
  }
  throw InvalidArgument(fmt::format("no route to \"{}\": {}", host, describe_errno(code)));
}

bool encrypts_tcp_urls(const Config& config) {
  return std::ranges::count(config.transports, "tls") > 0 &&
         std::ranges::count(config.transports, "tcp") == 0;
}

bool uses_certificates(const Config& config) {
  return std::ranges::count(config.transports, "tls") > 0 &&
         !(config.tls_certificate.empty() && config.tls_key.empty() && config.tls_ca.empty());
}

std::string listen_url(const Config& config, std::string_view host) {
  const bool prefers_tls =
      std::ranges::find(config.transports, "tls") < std::ranges::find(config.transports, "tcp");
  return Url::of(prefers_tls && (uses_certificates(config) || !encrypts_tcp_urls(config)) ? "tls" : "tcp",
                 host)
      .text();
}

}  // namespace tensorway
