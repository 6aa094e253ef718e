#include "pipe/sockets.h"

#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <filesystem>

#include "pipe/fixtures.h"

namespace tensorway::test {
namespace {

union Address {
  sockaddr any;
  sockaddr_in four;
  sockaddr_in6 six;
};

Address loopback(int family, int port) {
  const std::uint16_t number = htons(port);
  if (family == AF_INET) return {.four = {AF_INET, number, {htonl(INADDR_LOOPBACK)}, {}}};
  return {.six = {AF_INET6, number, 0, in6addr_loopback, 0}};
}

}  // namespace

Socket::Socket(int family) : family_(family), descriptor_(socket(family, SOCK_STREAM | SOCK_CLOEXEC, 0)) {}

Socket::Socket(const Socket& listening, Accept /*tag*/)
    : family_(listening.family_),
      descriptor_(accept4(listening.descriptor_, nullptr, nullptr, SOCK_CLOEXEC)) {}

Socket::~Socket() { close(descriptor_); }

int Socket::bind() const {
  Address address = loopback(family_, 0);
  socklen_t size = sizeof address;
  if (::bind(descriptor_, &address.any, size) != 0 || getsockname(descriptor_, &address.any, &size) != 0)
    return 0;
  return ntohs(family_ == AF_INET ? address.four.sin_port : address.six.sin6_port);
}

void Socket::listen() const { ASSERT_EQ(::listen(descriptor_, 8), 0); }

void Socket::connect(int port) const {
  const Address address = loopback(family_, port);
  ASSERT_EQ(::connect(descriptor_, &address.any, sizeof address), 0);
}

void Socket::write(std::string_view text) const {
  ASSERT_EQ(send(descriptor_, text.data(), text.size(), MSG_NOSIGNAL), std::ssize(text));
}

bool Socket::is_hung_up_on() const {
  const timeval patience{kPatience.count(), 0};
  setsockopt(descriptor_, SOL_SOCKET, SO_RCVTIMEO, &patience, sizeof patience);
  std::array<char, 256> ignored{};
  while (true) {
    const ssize_t count = read(descriptor_, ignored.data(), ignored.size());
    if (count <= 0) return count == 0 || errno == ECONNRESET;
  }
}

int port_of(const std::string& url) { return std::stoi(url.substr(url.rfind(':') + 1)); }

std::map<int, std::string> open_descriptors() {
  std::map<int, std::string> found;
  for (const auto& entry : std::filesystem::directory_iterator("/proc/self/fd")) {
    std::error_code closed_meanwhile;
    const std::string target = std::filesystem::read_symlink(entry, closed_meanwhile);
    // The listing itself is one of them.
    if (!closed_meanwhile && !target.starts_with("/proc/"))
      found[std::stoi(entry.path().filename())] = target;
  }
  return found;
}

}  // namespace tensorway::test
