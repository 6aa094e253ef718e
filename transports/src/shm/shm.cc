#include <fmt/format.h>
#include <sys/un.h>

#include "shm/shm_connection.h"
#include "socket_acceptor.h"
#include "tensorway/transports.h"

namespace tensorway::transports {
namespace {

constexpr std::size_t kMaxNameLength = 90;

/// In the abstract namespace, so that nothing is left behind in any directory.
SocketAddress socket_address(std::string_view name) {
  if (name.size() > kMaxNameLength) {
    throw InvalidArgument(
        fmt::format("the name in \"shm://{}\" is over {} characters", name, kMaxNameLength));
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

class ShmTransport final : public Transport {
 public:
  [[nodiscard]] std::string_view name() const override { return "shm"; }
  [[nodiscard]] Reach reach() const override { return Reach::kHost; }

  [[nodiscard]] Failure diagnose(const Config& config) const override {
    return attempt(ErrorKind::kInvalidArgument, [&] {
      const Segment segment(Segment::create(ring_bytes(Load::kNone)));
      (void)listen({}, config);
    });
  }

  [[nodiscard]] std::unique_ptr<Acceptor> listen(std::string_view address,
                                                 const Config& /*config*/) const override {
    const std::string name = address.empty() ? random_hex() : std::string(address);
    Fd socket = listening_socket(socket_address(name));
    if (!socket)
      throw InvalidArgument(fmt::format("cannot listen on shm://{}: {}", address, describe_errno(errno)));
    return make_acceptor(std::move(socket), name, [](Engine& engine, Fd accepted) {
      return std::make_unique<ShmConnection>(engine, std::move(accepted));
    });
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

std::shared_ptr<const Transport> shm() { return std::make_shared<ShmTransport>(); }

}  // namespace tensorway::transports
