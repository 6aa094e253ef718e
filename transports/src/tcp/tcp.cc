#include "tcp/tcp.h"

#include <fmt/format.h>

#include <cerrno>
#include <charconv>

#include "socket_acceptor.h"
#include "tcp/tcp_connection.h"
#include "tensorway/network.h"
#include "tensorway/transports.h"

namespace tensorway::transports {
namespace {

std::string join(std::string_view host, int port) {
  return tcp_url(host, port).substr(std::string_view("tcp://").size());
}

std::unique_ptr<Connection> wrap(Engine& engine, Fd accepted) {
  return std::make_unique<TcpConnection>(engine, std::move(accepted));
}

class Tcp final : public Transport {
 public:
  explicit Tcp(std::string_view scheme) : scheme_(scheme) {}

  [[nodiscard]] std::string_view name() const override { return scheme_; }
  [[nodiscard]] Reach reach() const override { return Reach::kNetwork; }

  [[nodiscard]] Failure diagnose(const Config& config) const override {
    try {
      (void)bind_to({config.interface.empty() ? "127.0.0.1" : interface_address(config.interface)});
      return std::nullopt;
    } catch (const Error& error) {
      return error;
    }
  }

  [[nodiscard]] std::unique_ptr<Acceptor> listen(std::string_view address,
                                                 const Config& /*config*/) const override {
    const HostAndPort asked = split_address(scheme_, address.empty() ? "127.0.0.1:0" : address);
    Fd socket = bind_to(asked);
    SocketAddress bound{.size = sizeof bound.storage};
    if (::listen(socket.get(), SOMAXCONN) != 0 ||
        getsockname(socket.get(), reinterpret_cast<sockaddr*>(&bound.storage), &bound.size) != 0) {
      throw InvalidArgument(
          fmt::format("cannot listen on {}://{}: {}", scheme_, address, describe_errno(errno)));
    }
    return std::make_unique<SocketAcceptor>(std::move(socket), join(bound.host(), bound.port()), wrap);
  }

  [[nodiscard]] std::unique_ptr<Connection> connect(Engine& engine, std::string_view address,
                                                    Load /*load*/) const override {
    const HostAndPort parts = split_address(scheme_, address);
    return std::make_unique<TcpConnection>(engine, parts.host, parts.port);
  }

 private:
  [[nodiscard]] Fd bind_to(const HostAndPort& asked) const {
    std::string problem;
    for (const SocketAddress& address : resolve_now(asked.host, asked.port)) {
      Fd socket = stream_socket(address.storage.ss_family);
      const int on = 1;
      if (socket && setsockopt(socket.get(), SOL_SOCKET, SO_REUSEADDR, &on, sizeof on) == 0 &&
          bind(socket.get(), address.get(), address.size) == 0) {
        return socket;
      }
      problem = describe_errno(errno);
    }
    throw InvalidArgument(
        fmt::format("cannot listen on {}://{}: {}", scheme_, join(asked.host, asked.port), problem));
  }

  const std::string scheme_;
};

}  // namespace

HostAndPort split_address(std::string_view scheme, std::string_view address) {
  const std::size_t colon = address.rfind(':');
  std::string_view host = address.substr(0, colon);
  const std::string_view digits = colon == std::string_view::npos ? "" : address.substr(colon + 1);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);

  HostAndPort parts{std::string(host)};
  const auto [end, problem] = std::from_chars(digits.data(), digits.data() + digits.size(), parts.port);
  const bool good_port = problem == std::errc() && end == digits.data() + digits.size();
  // The resolver would stop at a NUL, and find another host.
  if (!good_port || host.empty() || host.find('\0') != std::string_view::npos ||
      host.find_first_of(bracketed ? "[]/ " : "[]/ :") != std::string_view::npos) {
    throw InvalidArgument(fmt::format(
        "\"{0}://{1}\" is not {0}://HOST:PORT, with a port up to 65535 and an IPv6 address in brackets",
        scheme, address));
  }
  return parts;
}

std::shared_ptr<const Transport> tcp_named(std::string_view scheme) { return std::make_shared<Tcp>(scheme); }
std::shared_ptr<const Transport> tcp() { return tcp_named("tcp"); }

}  // namespace tensorway::transports
