#include "nccl/wires.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "common.h"

namespace standin {
namespace {

bool write_all(int descriptor, const void* bytes, std::size_t size) {
  return ::send(descriptor, bytes, size, MSG_NOSIGNAL) == static_cast<ssize_t>(size);
}

bool read_all(int descriptor, void* bytes, std::size_t size) {
  return recv(descriptor, bytes, size, MSG_WAITALL) == static_cast<ssize_t>(size);
}

int new_socket() { return socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0); }

}  // namespace

Wires::~Wires() {
  for (const int descriptor : sockets_) {
    if (descriptor >= 0) close(descriptor);
  }
}

/// Waits until `descriptor` is readable, or for a moment if it is -1.
bool Wires::pause(int descriptor) const {
  pollfd entry{descriptor, POLLIN, 0};
  while (poll(&entry, 1, 1) != 1 && descriptor >= 0 && !cut_) {
  }
  return !cut_;
}

bool Wires::connect(const std::string& name, int rank) {
  sockaddr_un place{AF_UNIX, {}};
  name.copy(place.sun_path + 1, sizeof place.sun_path - 1);
  const auto* address = reinterpret_cast<const sockaddr*>(&place);
  out_ = &sockets_.at(rank);
  in_ = &sockets_.at(1 - rank);
  if (rank == 1) {
    for (std::atomic<int>& descriptor : sockets_) {
      descriptor = new_socket();
      while (::connect(descriptor, address, sizeof place) != 0 && pause(-1)) {
      }
    }
    return !cut_;
  }
  const int listener = new_socket();
  if (bind(listener, address, sizeof place) != 0 || listen(listener, 2) != 0)
    fatal("an NCCL id is used twice");
  for (std::atomic<int>& descriptor : sockets_) {
    if (pause(listener)) descriptor = accept4(listener, nullptr, nullptr, SOCK_CLOEXEC);
  }
  close(listener);
  return !cut_;
}

std::string Wires::trade(std::string text) {
  text.resize(256);
  return write_all(*out_, text.data(), text.size()) && read_all(*in_, text.data(), text.size()) ? text.c_str()
                                                                                                : "";
}

bool Wires::send(const void* bytes, std::size_t size) {
  std::size_t wanted = 0;
  if (!read_all(*out_, &wanted, sizeof wanted)) return false;
  if (wanted != size)
    fatal("a send of " + std::to_string(size) + " bytes meets a receive of " + std::to_string(wanted));
  return write_all(*out_, bytes, size);
}

bool Wires::receive(void* bytes, std::size_t size) {
  return write_all(*in_, &size, sizeof size) && read_all(*in_, bytes, size);
}

void Wires::cut() {
  cut_ = true;
  for (const int descriptor : sockets_) shutdown(descriptor, SHUT_RDWR);
}

}  // namespace standin
