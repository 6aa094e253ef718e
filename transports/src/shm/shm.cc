#include <fmt/format.h>
#include <sys/un.h>

#include "shm/ring.h"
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

/// One byte of data, which a descriptor needs to travel with, and room for that descriptor.
struct DescriptorMessage {
  char byte = 0;
  iovec piece{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  // The control length is unpadded, or the kernel would install a second descriptor that a peer sends along.
  msghdr header{nullptr, 0, &piece, 1, control.data(), CMSG_LEN(sizeof(int)), 0};
};

void send_descriptor(const Fd& socket, const Fd& sent) {
  DescriptorMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int fd = sent.get();
  std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  if (sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) != 1)
    throw PeerLost("cannot pass shared memory: " + describe_errno(errno));
}

Fd receive_descriptor(const Fd& socket) {
  return Fd::open([&socket] {
    DescriptorMessage message;
    if (recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC) < 0) return -1;
    errno = EPROTO;
    const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    int fd = -1;
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof fd)) {
      std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    }
    return fd;
  });
}

/// The dialler writes into ring 0.
struct Rings {
  Rings(const Fd& memory, bool dialling)
      : segment(memory), in(segment, dialling ? 1 : 0), out(segment, dialling ? 0 : 1) {}
  Segment segment;
  RingEnd<RingRole::kReader> in;
  RingEnd<RingRole::kWriter> out;
};

/// Two rings in shared memory. The Unix socket passes the memory across, wakes an end that sleeps, and
/// reports the peer's death.
class ShmConnection final : public Connection, Pollable {
 public:
  /// The dialling end gives the `memory`; the other gives none, and waits for it.
  ShmConnection(Engine& engine, Fd socket, const Fd& memory) : engine_(engine), socket_(std::move(socket)) {
    if (memory) {
      rings_.emplace(memory, /*dialling=*/true);
      send_descriptor(socket_, memory);
    }
    watch_.emplace(engine_, socket_.get(), FdWatch::Heat::kCold, [this](Readiness) { on_socket_ready(); });
    watch_->want({.read = true});
    add_pollable(engine_, *this);
  }

  void want(Readiness events) override {
    if (std::exchange(wanted_, events) != events) rearm_pollables(engine_);
  }

  std::size_t read(std::span<const iovec> into) override {
    // Loaded before reading, so that the bytes which the peer wrote before it went are still delivered.
    const bool ended = ended_;
    const std::size_t size = rings_ ? rings_->in.move(into, [this] { ring_doorbell(); }) : 0;
    if (size == 0 && ended) throw PeerLost("the connection ended");
    return size;
  }

  std::size_t write(std::span<const iovec> from) override {
    if (ended_) throw PeerLost("the connection ended");
    try {
      return rings_ ? rings_->out.move(from, [this] { ring_doorbell(); }) : 0;
    } catch (const Error&) {
      // A failed write must show in reading too; this makes both ends' sockets report the end.
      shutdown(socket_.get(), SHUT_RDWR);
      throw;
    }
  }

  void close() override {
    watch_.reset();
    remove_pollable(engine_, *this);
  }

  [[nodiscard]] std::optional<pid_t> peer_process() const override {
    // Zero stands for a process outside our namespace of process ids.
    const pid_t pid = peer_credentials().pid;
    return pid != 0 ? std::optional(pid) : std::nullopt;
  }

  [[nodiscard]] std::optional<uid_t> peer_user() const override { return peer_credentials().uid; }

  [[nodiscard]] std::string peer_address() const override {
    const std::optional<pid_t> pid = peer_process();
    return pid ? "process " + std::to_string(*pid) : "a process of this host";
  }

 private:
  [[nodiscard]] ucred peer_credentials() const {
    ucred peer{.pid = 0, .uid = static_cast<uid_t>(-1), .gid = 0};
    socklen_t size = sizeof peer;
    getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size);
    return peer;
  }

  bool poll() override {
    const Readiness ready = readiness();
    if (ready == Readiness{}) return false;
    observer_->on_ready(ready);
    return true;
  }

  bool arm() override {
    if (rings_ && wanted_.read) rings_->in.announce_sleep();
    if (rings_ && wanted_.write) rings_->out.announce_sleep();
    return readiness() == Readiness{};
  }

  void disarm() override {
    if (!rings_) return;
    rings_->in.announce_polling();
    rings_->out.announce_polling();
  }

  [[nodiscard]] Readiness readiness() const {
    if (ended_.load(std::memory_order_relaxed)) return wanted_;
    if (!rings_) return {};
    return {wanted_.read && rings_->in.ready(), wanted_.write && rings_->out.ready()};
  }

  void on_socket_ready() {
    rings_ ? drain_doorbells() : receive_memory();
    if (ended_) watch_->want({});
    // The peer has cleared our "sleeping" flag when it rang.
    rearm_pollables(engine_);
  }

  void receive_memory() {
    const Fd memory = receive_descriptor(socket_);
    if (!memory && errno == EAGAIN) return;
    const Failure failure =
        attempt(ErrorKind::kPeerLost, [&] { rings_.emplace(memory, /*dialling=*/false); });
    if (failure) engine_.log(LogLevel::kDebug, "refused " + peer_address() + ": " + failure->what());
    ended_ = failure.has_value();
  }

  void drain_doorbells() {
    std::array<char, 64> doorbells{};
    const ssize_t received = recv(socket_.get(), doorbells.data(), doorbells.size(), 0);
    if (received == 0 || (received < 0 && errno != EAGAIN && errno != EINTR)) ended_ = true;
  }

  /// Needs no check: a full socket will wake the peer anyway, and `watch_` reports a closed one.
  void ring_doorbell() const { send(socket_.get(), "", 1, MSG_NOSIGNAL); }

  Engine& engine_;
  Fd socket_;
  std::optional<FdWatch> watch_;
  Readiness wanted_;
  /// Constant once the connection has carried a byte.
  std::optional<Rings> rings_;
  std::atomic<bool> ended_ = false;
};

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
      return std::make_unique<ShmConnection>(engine, std::move(accepted), Fd());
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
    return std::make_unique<ShmConnection>(engine, std::move(socket), Segment::create(ring_bytes(load)));
  }
};

}  // namespace

std::shared_ptr<const Transport> shm() { return std::make_shared<ShmTransport>(); }

}  // namespace tensorway::transports
