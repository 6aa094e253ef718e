#include "shm/shm_connection.h"

#include <cerrno>

namespace tensorway::transports {
namespace {

/// One byte of data, which a descriptor needs to travel with, and room for that descriptor.
struct DescriptorMessage {
  DescriptorMessage() {
    header.msg_iov = &piece;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    // Unpadded, or the kernel would install a second descriptor that a stranger sends along.
    header.msg_controllen = CMSG_LEN(sizeof(int));
  }

  char byte = 0;
  iovec piece{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

void send_descriptor(const Fd& socket, const Fd& sent) {
  DescriptorMessage message;
  cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int fd = sent.get();
  std::memcpy(CMSG_DATA(rights), &fd, sizeof fd);
  if (sendmsg(socket.get(), &message.header, MSG_NOSIGNAL) != 1) {
    throw PeerLost("cannot pass shared memory: " + describe_errno(errno));
  }
}

Fd receive_descriptor(const Fd& socket) {
  return Fd::open([&socket] {
    DescriptorMessage message;
    const ssize_t received = recvmsg(socket.get(), &message.header, MSG_CMSG_CLOEXEC);
    if (received < 0) return -1;
    errno = EPROTO;
    const cmsghdr* rights = CMSG_FIRSTHDR(&message.header);
    int fd = -1;
    if (rights != nullptr && rights->cmsg_type == SCM_RIGHTS && rights->cmsg_len == CMSG_LEN(sizeof fd)) {
      std::memcpy(&fd, CMSG_DATA(rights), sizeof fd);
    }
    return fd;
  });
}

}  // namespace

ShmConnection::ShmConnection(Engine& engine, Fd socket) : engine_(engine), socket_(std::move(socket)) {
  watch();
}

ShmConnection::ShmConnection(Engine& engine, Fd socket, std::size_t ring_bytes)
    : engine_(engine), socket_(std::move(socket)) {
  const Fd memory = Segment::create(ring_bytes);
  rings_ = std::make_unique<Rings>(memory, true);
  send_descriptor(socket_, memory);
  watch();
}

void ShmConnection::watch() {
  watch_ = std::make_unique<FdWatch>(engine_, socket_.get(), FdWatch::Heat::kCold,
                                     [this](Readiness) { on_socket_ready(); });
  watch_->want({.read = true});
  add_pollable(engine_, *this);
}

void ShmConnection::on_socket_ready() {
  if (rings_) {
    std::array<char, 64> doorbells{};
    const ssize_t received = recv(socket_.get(), doorbells.data(), doorbells.size(), 0);
    if (received == 0 || (received < 0 && errno != EAGAIN && errno != EINTR)) ended_ = true;
  } else {
    receive_memory();
  }
  if (ended_) watch_->want({});
  // Whoever rang has cleared our flag.
  rearm_pollables(engine_);
}

void ShmConnection::receive_memory() {
  const Fd memory = receive_descriptor(socket_);
  if (!memory && errno == EAGAIN) return;
  try {
    rings_ = std::make_unique<Rings>(memory, false);
  } catch (const Error& error) {
    engine_.log(LogLevel::kDebug, "refused " + peer_address() + ": " + error.what());
    ended_ = true;
  }
}

void ShmConnection::ring_doorbell() const {
  // If the socket is full the peer has been rung already, and if it is gone our own watch says so.
  send(socket_.get(), "", 1, MSG_NOSIGNAL);
}

Readiness ShmConnection::readiness() const {
  if (ended_.load(std::memory_order_relaxed)) return wanted_;
  if (!rings_) return {};
  return {wanted_.read && rings_->in.ready(), wanted_.write && rings_->out.ready()};
}

bool ShmConnection::poll() {
  const Readiness ready = readiness();
  if (ready == Readiness{}) return false;
  observer_->on_ready(ready);
  return true;
}

bool ShmConnection::arm() {
  if (rings_ && wanted_.read) rings_->in.announce_sleep();
  if (rings_ && wanted_.write) rings_->out.announce_sleep();
  return readiness() == Readiness{};
}

void ShmConnection::disarm() {
  if (!rings_) return;
  rings_->in.announce_polling();
  rings_->out.announce_polling();
}

void ShmConnection::want(Readiness events) {
  if (std::exchange(wanted_, events) != events) rearm_pollables(engine_);
}

std::size_t ShmConnection::read(std::span<const iovec> into) {
  // Looked at first: what the peer wrote before it went is still to be read.
  const bool ended = ended_;
  const std::size_t size = rings_ ? rings_->in.move(into, [this] { ring_doorbell(); }) : 0;
  if (size == 0 && ended) throw PeerLost("the connection ended");
  return size;
}

std::size_t ShmConnection::write(std::span<const iovec> from) {
  if (ended_) throw PeerLost("the connection ended");
  try {
    return rings_ ? rings_->out.move(from, [this] { ring_doorbell(); }) : 0;
  } catch (const Error&) {
    // A failed write must show in reading too; this makes both ends' sockets report the end.
    shutdown(socket_.get(), SHUT_RDWR);
    throw;
  }
}

void ShmConnection::close() {
  watch_.reset();
  remove_pollable(engine_, *this);
}

std::optional<pid_t> ShmConnection::peer_process() const {
  ucred peer{};
  socklen_t size = sizeof peer;
  // Zero stands for a process outside our namespace of process ids.
  if (getsockopt(socket_.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.pid == 0)
    return std::nullopt;
  return peer.pid;
}

std::string ShmConnection::peer_address() const {
  const std::optional<pid_t> pid = peer_process();
  return pid ? "process " + std::to_string(*pid) : "a process of this host";
}

}  // namespace tensorway::transports
