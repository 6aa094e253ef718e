#include "tcp/tcp_connection.h"

#include <linux/sockios.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/ioctl.h>

#include <algorithm>
#include <cerrno>
#include <climits>

#include "socket_acceptor.h"
#include "tensorway/network.h"

namespace tensorway::transports {
namespace {

/// Up to this size, copying the pieces into one buffer for `send` is quicker than `sendmsg`.
constexpr std::size_t kMaxGatheredBytes = std::size_t{8} << 10;

msghdr header_for(std::span<const iovec> pieces) {
  msghdr header{};
  header.msg_iov = const_cast<iovec*>(pieces.data());
  header.msg_iovlen = std::min<std::size_t>(pieces.size(), IOV_MAX);
  return header;
}

std::size_t bytes_moved(const Fd& socket, ssize_t result) {
  if (result >= 0) return static_cast<std::size_t>(result);
  const int code = errno;
  if (code == EAGAIN || code == EINTR) return 0;
  // Some errors leave the socket open though bytes are lost. Shut it down, so that both ends see the end.
  shutdown(socket.get(), SHUT_RDWR);
  throw PeerLost(describe_errno(code));
}

}  // namespace

TcpConnection::TcpConnection(Engine& engine, Fd accepted) : engine_(engine), connected_(true) {
  SocketAddress peer{.size = sizeof peer.storage};
  getpeername(accepted.get(), reinterpret_cast<sockaddr*>(&peer.storage), &peer.size);
  peer_ = tcp_url(peer.host(), peer.port());
  adopt(std::move(accepted));
}

TcpConnection::TcpConnection(Engine& engine, const std::string& host, int port)
    : engine_(engine), peer_(tcp_url(host, port)), untried_addresses_(parse_address(host, port)) {
  if (!untried_addresses_.empty()) {
    dial_next();
    if (dial_failed_) throw PeerLost(dial_error_);
    return;
  }
  resolver_ = std::make_unique<Resolver>(engine, host, port,
                                         [this](std::vector<SocketAddress> found, const std::string& error) {
                                           untried_addresses_ = std::move(found);
                                           dial_error_ = "cannot resolve the host name: " + error;
                                           dial_next();
                                           if (dial_failed_) observer_->on_ready(wanted_);
                                         });
}

void TcpConnection::adopt(Fd socket) {
  socket_ = std::move(socket);
  const int on = 1;
  setsockopt(socket_.get(), IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  watch_ = std::make_unique<FdWatch>(engine_, socket_.get(), FdWatch::Heat::kHot,
                                     [this](Readiness ready) { on_ready(ready); });
}

void TcpConnection::dial_next() {
  watch_.reset();
  while (!untried_addresses_.empty()) {
    const SocketAddress address = untried_addresses_.front();
    untried_addresses_.erase(untried_addresses_.begin());
    try {
      Fd socket = stream_socket(address.storage.ss_family);
      if (!socket || (connect(socket.get(), address.get(), address.size) != 0 && errno != EINPROGRESS)) {
        throw PeerLost(describe_errno(errno));
      }
      adopt(std::move(socket));
      return watch_->want({.write = true});
    } catch (const Error& error) {
      dial_error_ = error.what();
    }
  }
  dial_failed_ = true;
}

void TcpConnection::on_ready(Readiness ready) {
  if (connected_) return observer_->on_ready(ready);
  int code = 0;
  socklen_t size = sizeof code;
  getsockopt(socket_.get(), SOL_SOCKET, SO_ERROR, &code, &size);
  if (code == 0) {
    connected_ = true;
    return watch_->want(wanted_);
  }
  dial_error_ = describe_errno(code);
  dial_next();
  if (dial_failed_) observer_->on_ready(wanted_);
}

void TcpConnection::want(Readiness events) {
  wanted_ = events;
  if (connected_ && watch_) watch_->want(events);
}

bool TcpConnection::is_connected() const {
  if (dial_failed_) throw PeerLost(dial_error_);
  return connected_;
}

std::size_t TcpConnection::read(std::span<const iovec> into) {
  if (!is_connected()) return 0;
  msghdr header = header_for(into);
  const ssize_t result = into.size() == 1 ? recv(socket_.get(), into[0].iov_base, into[0].iov_len, 0)
                                          : recvmsg(socket_.get(), &header, 0);
  if (result == 0) throw PeerLost("the connection ended");
  return bytes_moved(socket_, result);
}

std::size_t TcpConnection::write(std::span<const iovec> from) {
  if (!is_connected()) return 0;
  if (from.size() == 1)
    return bytes_moved(socket_, send(socket_.get(), from[0].iov_base, from[0].iov_len, MSG_NOSIGNAL));
  std::size_t size = 0;
  for (std::size_t i = 0; i < from.size() && size <= kMaxGatheredBytes; ++i) size += from[i].iov_len;
  if (size > kMaxGatheredBytes) {
    const msghdr header = header_for(from);
    return bytes_moved(socket_, sendmsg(socket_.get(), &header, MSG_NOSIGNAL));
  }
  std::array<std::byte, kMaxGatheredBytes> gathered;
  std::byte* end = gathered.data();
  for (const iovec& piece : from)
    end = std::copy_n(static_cast<const std::byte*>(piece.iov_base), piece.iov_len, end);
  return bytes_moved(socket_, send(socket_.get(), gathered.data(), size, MSG_NOSIGNAL));
}

std::size_t TcpConnection::undelivered() const {
  int bytes = 0;
  return ioctl(socket_.get(), SIOCOUTQ, &bytes) == 0 ? static_cast<std::size_t>(bytes) : 0;
}

void TcpConnection::close() {
  watch_.reset();
  resolver_.reset();
}

}  // namespace tensorway::transports
