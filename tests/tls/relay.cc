#include "tls/relay.h"

#include <netinet/in.h>
#include <sys/socket.h>

#include <vector>

namespace tensorway::test {

Relay::Relay(const std::string& target_url)
    : door_(AF_INET), url_(target_url.substr(0, target_url.rfind(':') + 1) + std::to_string(door_.bind())) {
  door_.listen();
  server_ = std::jthread(&Relay::serve, this, port_of(target_url));
}

Relay::~Relay() { shutdown(door_.descriptor(), SHUT_RDWR); }

std::string Relay::seen() {
  const std::lock_guard lock(mutex_);
  std::string all;
  for (const std::string& stream : streams_) all += stream;
  return all;
}

void Relay::serve(int target_port) {
  std::list<Socket> sockets;
  std::vector<std::jthread> threads;
  for (;;) {
    const Socket& near = sockets.emplace_back(door_, Socket::Accept{});
    if (near.descriptor() < 0) break;
    const Socket& far = sockets.emplace_back(AF_INET);
    far.connect(target_port);
    threads.emplace_back(&Relay::forward, this, near.descriptor(), far.descriptor());
    threads.emplace_back(&Relay::forward, this, far.descriptor(), near.descriptor());
  }
  for (const Socket& socket : sockets) shutdown(socket.descriptor(), SHUT_RDWR);
}

void Relay::forward(int from, int to) {
  std::unique_lock lock(mutex_);
  std::string& stream = streams_.emplace_back();
  lock.unlock();
  // Odd, so that TLS records arrive in parts.
  std::string bytes(9973, '\0');
  for (ssize_t size = 0; (size = recv(from, bytes.data(), bytes.size(), 0)) > 0;) {
    lock.lock();
    stream.append(bytes.data(), size);
    lock.unlock();
    if (const std::ptrdiff_t at = until_damage_.fetch_sub(size); at >= 0 && at < size) bytes[at] ^= 1;
    if (send(to, bytes.data(), size, MSG_NOSIGNAL) != size) break;
  }
  shutdown(to, SHUT_RDWR);
}

}  // namespace tensorway::test
