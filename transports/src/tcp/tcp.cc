#include "tcp/tcp.h"

#include <fmt/format.h>

#include "socket_acceptor.h"
#include "tcp/tcp_connection.h"
#include "tensorway/network.h"
#include "tensorway/transports.h"

namespace tensorway::transports {
namespace {

Url host_and_port(std::string_view scheme, std::string_view address) {
  Url url = Url::parse(fmt::format("{}://{}", scheme, address));
  if (!url.host.empty()) return url;
  throw InvalidArgument(
      fmt::format("\"{}\" is not {}://HOST:PORT, with a port up to 65535 and an IPv6 address in brackets",
                  url.text(), scheme));
}

}  // namespace

Failure TcpTransport::diagnose(const Config& config) const {
  return attempt(ErrorKind::kInvalidArgument,
                 [&] { (void)listen(Url::of(name(), default_host(config)).address, config); });
}

std::unique_ptr<Acceptor> TcpTransport::listen(std::string_view address, const Config& /*config*/) const {
  const Url url = host_and_port(name(), address.empty() ? "127.0.0.1:0" : address);
  int problem = 0;
  for (SocketAddress local : resolve_now(url.host, url.port)) {
    Fd socket = listening_socket(local);
    problem = errno;
    if (!socket) continue;
    getsockname(socket.get(), reinterpret_cast<sockaddr*>(&local.storage), &local.size);
    return make_acceptor(std::move(socket), Url::of(name(), local.host(), local.port()).address,
                         [this](Engine& engine, Fd accepted) {
                           return wrap(engine, std::make_unique<TcpConnection>(engine, std::move(accepted)),
                                       /*dialling=*/false);
                         });
  }
  throw InvalidArgument(fmt::format("cannot listen on {}: {}", url.address, describe_errno(problem)));
}

std::unique_ptr<Connection> TcpTransport::connect(Engine& engine, std::string_view address,
                                                  Load /*load*/) const {
  const Url url = host_and_port(name(), address);
  return wrap(engine, std::make_unique<TcpConnection>(engine, url.host, url.port), /*dialling=*/true);
}

std::shared_ptr<const Transport> tcp() { return std::make_shared<TcpTransport>(); }

}  // namespace tensorway::transports
