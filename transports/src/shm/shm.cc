#include <fmt/format.h>
#include <sys/un.h>

#include <cerrno>

#include "shm/shm_connection.h"
#include "socket_acceptor.h"
#include "tensorway/transports.h"

namespace tensorway::transports {
namespace {

constexpr std::size_t kLongestName = 90;

/// In the abstract namespace, so that nothing is left behind in any directory.
SocketAddress socket_address(std::string_view name) {
  if (name.size() > kLongestName) {
    throw InvalidArgument(fmt::format("the name in \"shm://{}\" is over {} characters", name, kLongestName));
  }
  const std::string path = fmt::format("{}tensorway/{}", '\0', name);
  SocketAddress address{.size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + path.size())};
  auto& local = reinterpret_cast<sockaddr_un&>(address.storage);
  local.sun_family = AF_UNIX;
  path.copy(local.sun_path, path.size());
  return address;
}

std::size_t ring_bytes(Transport::Load load) {
  if (load == Transport::Load::kBulk) return std::size_t{1} << 20;
  return load == Transport::Load::kControl ? std::size_t{256} << 10 : std::size_t{4} << 10;
}

std::unique_ptr<Connection> wrap_in_rings(Engine& engine, Fd accepted) {
  return std::make_unique<ShmConnection>(engine, std::move(accepted));
}

class Shm final : public Transport {
 public:
  [[nodiscard]] std::string_view name() const override { return "shm"; }
  [[nodiscard]] Reach reach() const override { return Reach::kHost; }

  [[nodiscard]] Failure diagnose(const Config& config) const override {
    try {
      const Segment segment(Segment::create(ring_bytes(Load::kNone)));
      const std::unique_ptr<Acceptor> acceptor = listen({}, config);
      return std::nullopt;
    } catch (const Error& error) {
      return error;
    }
  }

  [[nodiscard]] std::unique_ptr<Acceptor> listen(std::string_view address,
                                                 const Config& /*config*/) const override {
    std::string name(address);
    if (name.empty()) {
      for (const std::byte byte : random_nonce())
        name += fmt::format("{:02x}", std::to_integer<unsigned>(byte));
    }
    const SocketAddress local = socket_address(name);
    Fd socket = stream_socket(AF_UNIX);
    if (!socket || bind(socket.get(), local.get(), local.size) != 0 ||
        ::listen(socket.get(), SOMAXCONN) != 0) {
      throw InvalidArgument(fmt::format("cannot listen on shm://{}: {}", address, describe_errno(errno)));
    }
    return std::make_unique<SocketAcceptor>(std::move(socket), name, wrap_in_rings);
  }

  [[nodiscard]] std::unique_ptr<Connection> connect(Engine& engine, std::string_view address,
                                                    Load load) const override {
    const SocketAddress remote = socket_address(address);
    Fd socket = stream_socket(AF_UNIX);
    if (!socket || ::connect(socket.get(), remote.get(), remote.size) != 0) {
      const int code = errno;
      throw PeerLost(describe_errno(code) +
                     (code == ECONNREFUSED ? " (nothing listens there in this network namespace)" : ""));
    }
    return std::make_unique<ShmConnection>(engine, std::move(socket), ring_bytes(load));
  }
};

}  // namespace

std::shared_ptr<const Transport> shm() { return std::make_shared<Shm>(); }

}  // namespace tensorway::transports
