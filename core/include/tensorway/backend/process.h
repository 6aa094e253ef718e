#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <utility>

namespace tensorway {

/// Rises in a forked child, so that an object can tell that it was inherited.
std::uint32_t fork_generation() noexcept;

/// Owns a file descriptor, which a forked child closes at once: a copy there would hide this process's death
/// from its peers.
class Fd {
 public:
  Fd() = default;
  /// `make` returns a descriptor, or -1 with `errno` set, which gives an empty `Fd` and keeps `errno`. No
  /// fork can come between its making and its registration.
  static Fd open(const std::function<int()>& make);

  Fd(Fd&& other) noexcept : fd_(std::exchange(other.fd_, -1)), generation_(other.generation_) {}
  Fd& operator=(Fd&& other) noexcept;
  ~Fd();

  [[nodiscard]] int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
  std::uint32_t generation_ = 0;
};

/// The system's message for an `errno` value.
std::string describe_errno(int code);

/// 128 bits from a cryptographic generator.
using Nonce = std::array<std::byte, 16>;
Nonce random_nonce();
/// The same as 32 hexadecimal digits.
std::string random_hex();

}  // namespace tensorway
