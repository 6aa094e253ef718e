#pragma once

#include <map>
#include <string>
#include <string_view>

namespace tensorway::test {

/// A plain TCP socket that only ever binds or dials the loopback address of its family.
class Socket {
 public:
  struct Accept {};

  explicit Socket(int family);
  /// Waits for a connection to `listening`. Has no descriptor if that is shut down.
  Socket(const Socket& listening, Accept /*tag*/);
  Socket(const Socket&) = delete;
  Socket& operator=(const Socket&) = delete;
  ~Socket();

  [[nodiscard]] int descriptor() const { return descriptor_; }
  /// Takes a free port and returns it, or 0 if this machine lacks the family.
  [[nodiscard]] int bind() const;
  void listen() const;
  void connect(int port) const;
  void write(std::string_view text) const;
  /// Reads until the other end hangs up. False if it never does.
  [[nodiscard]] bool is_hung_up_on() const;

 private:
  int family_;
  int descriptor_;
};

int port_of(const std::string& url);

/// This process's descriptors, each with what it refers to, such as "socket:[4711]".
std::map<int, std::string> open_descriptors();

}  // namespace tensorway::test
