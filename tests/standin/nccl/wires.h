#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <string>

namespace standin {

/// The connections between the two ranks of a communicator: a Unix socket for each direction. One thread at a
/// time uses each direction, and any may `cut`. The methods give false once either rank has cut them or died.
class Wires {
 public:
  Wires() = default;
  Wires(const Wires&) = delete;
  Wires& operator=(const Wires&) = delete;
  ~Wires();

  /// Waits for the other rank that has this name.
  bool connect(const std::string& name, int rank);
  /// Gives the other rank's text, or nothing.
  std::string trade(std::string text);

  /// Nothing is buffered: a send lasts until its receive has begun. Sizes that differ are fatal.
  bool send(const void* bytes, std::size_t size);
  bool receive(void* bytes, std::size_t size);

  void cut();

 private:
  bool pause(int descriptor) const;

  std::array<std::atomic<int>, 2> sockets_{-1, -1};
  std::atomic<int>* out_ = nullptr;
  std::atomic<int>* in_ = nullptr;
  std::atomic<bool> cut_ = false;
};

}  // namespace standin
