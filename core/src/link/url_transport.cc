#include "link/url_transport.h"

#include <fmt/format.h>
#include <unistd.h>

#include "tensorway/detail/context_core.h"

namespace tensorway::detail {
namespace {

/// What the kernel reports for every user that a user namespace does not map, so it identifies nobody.
constexpr uid_t kOverflowUid = 65534;

/// Certificates, where they are configured, are checked for every pipe, so they rule the alias out.
bool has_alias(const Config& config, const Url& url) {
  return url.scheme == "tcp" && !url.host.empty() && config.transports.front() == "shm" &&
         !uses_certificates(config);
}

std::string alias_address(const ContextCore& context, const std::string& host, int port) {
  return fmt::format("{:x}/{}/{}", std::hash<std::string>()(context.host_id()), host, port);
}

/// The addresses that a listener on this host may be bound to, if `host` leads to it. Resolves no names.
std::vector<std::string> local_bindings(const std::string& host) {
  if (host == "localhost") return {"127.0.0.1", "::1", "0.0.0.0", "::"};
  const std::vector<SocketAddress> parsed = parse_address(host, 0);
  if (parsed.empty()) return {};
  const std::string numeric = parsed[0].host();
  if (!parsed[0].is_loopback() && numeric != "0.0.0.0" && numeric != "::") {
    bool local = false;
    attempt(ErrorKind::kPeerLost, [&] { local = address_towards(numeric) == numeric; });
    // Not a wildcard listener's: that learns its own address from the peers that come in through its port.
    return local ? std::vector{numeric} : std::vector<std::string>();
  }
  if (parsed[0].storage.ss_family == AF_INET6) return {numeric, "::"};
  return {numeric, "0.0.0.0", "::"};
}

}  // namespace

const Transport& transport_for(const ContextCore& context, std::string_view url) {
  const Url parts = Url::parse(url);
  if (parts.address.empty())
    throw InvalidArgument(fmt::format("\"{}\" is not a URL; one looks like tcp://127.0.0.1:9000", url));
  if (parts.scheme == "tls" && std::ranges::count(context.config().transports, "tls") == 0)
    throw InvalidArgument("a tls:// URL needs tls in transports (TENSORWAY_TRANSPORTS)");
  // A tcp:// URL without a host and port is left to tcp, whose error shows it as it was written.
  const bool encrypted = parts.scheme == "tcp" && !parts.host.empty() && encrypts_tcp_urls(context.config());
  return context.registry().transport(encrypted ? "tls" : parts.scheme);
}

LocalAlias listen_on_alias(const ContextCore& context, const Url& url) {
  if (!has_alias(context.config(), url)) return {};
  LocalAlias alias{&context.registry().transport("shm"), alias_address(context, url.host, url.port), {}, {}};
  if (const Failure failure = attempt(ErrorKind::kInvalidArgument, [&] {
        alias.acceptor = alias.transport->listen(alias.address, context.config());
      })) {
    context.engine().log_now(LogLevel::kInfo, fmt::format("peers on this host reach {} through its port: {}",
                                                          url.text(), failure->what()));
  }
  return alias;
}

LocalAlias dial_alias(const ContextCore& context, const Url& url) {
  if (!has_alias(context.config(), url) || geteuid() == kOverflowUid) return {};
  for (const std::string& host : local_bindings(url.host)) {
    LocalAlias alias{&context.registry().transport("shm"), alias_address(context, host, url.port), {}, {}};
    attempt(ErrorKind::kPeerLost, [&] {
      alias.connection = alias.transport->connect(context.engine(), alias.address, Transport::Load::kControl);
    });
    if (!alias.connection) continue;
    // Any user can bind such an address, and must not get a proof of the secret that way.
    if (alias.connection->peer_user() == geteuid()) return alias;
    alias.connection->close();
    context.engine().dispose(std::move(alias.connection));
  }
  return {};
}

}  // namespace tensorway::detail
