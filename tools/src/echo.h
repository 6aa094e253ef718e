#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <optional>

#include "mirrored_buffer.h"

/// The two ends of the benchmark. A message with one buffer is a request or its echo; one with none carries,
/// as metadata, the error that stopped the echoing end. A request with metadata asks that end to expose its
/// buffer.
///
/// Both ends wait on their own thread, which moves the traffic without a hand-off, and both give up on a
/// silent peer.
namespace tensorway::tools {

/// Echoes until the peer closes the pipe. An error is passed on to the peer as well as thrown.
void serve_echoes(Context& context, Pipe& pipe);

/// Sends buffers of one size and checks what comes back. Belongs to one thread.
class EchoClient {
 public:
  EchoClient(Context& context, Pipe& pipe, std::size_t size, Device device, Device peer_device, bool exposed);

  /// Times one echo, and checks both ends of the buffer. Touching the rest would disturb the caches, and
  /// leave the peer idle for long enough to fall asleep. On a device even that much would, so it checks
  /// nothing.
  Clock::duration timed_round();

  /// Echoes new contents and checks every byte.
  void checked_round();

 private:
  Clock::duration echo();
  void compare(std::size_t offset, std::size_t count) const;

  Pipe& pipe_;
  Clock::duration timeout_;
  MirroredBuffer source_;
  MirroredBuffer target_;
  std::optional<Exposure> exposure_;
  std::uint64_t round_ = 0;
};

}  // namespace tensorway::tools
