#pragma once

#include <cstdint>
#include <memory>

#include "tensorway/backend/process.h"
#include "tensorway/weights/array.h"

namespace tensorway::weights {

/// Random, and never 0.
std::uint64_t random_id();

/// A rank's snapshot in a memfd whose size is sealed, after a header that says which version it holds.
///
/// A subscriber on the same host maps it, and pins the version by a shared `flock` while it copies. The
/// publisher reuses the memory only if it gets the exclusive lock at once. So the copy needs nothing more of
/// the publisher, a reader that dies unpins, and one that freezes keeps only this memory.
class SharedMemory {
 public:
  /// What a subscriber needs to open it. It learns that only after it has proved the secret.
  struct Address {
    std::uint64_t id = 0;
    std::int32_t process = 0;
    std::int32_t descriptor = 0;
  };

  /// For the publisher. Throws `Overloaded` when memory runs out.
  explicit SharedMemory(std::int64_t size);
  /// For a subscriber, read-only, through /proc. Throws `InvalidArgument` if that does not lead to it, as
  /// from another PID namespace or user.
  SharedMemory(const Address& address, std::int64_t size);
  SharedMemory(const SharedMemory&) = delete;
  SharedMemory& operator=(const SharedMemory&) = delete;
  ~SharedMemory();

  [[nodiscard]] const Address& address() const { return address_; }
  [[nodiscard]] std::byte* data() const { return mapping_ + kHeaderBytes; }

  /// For the publisher: withdraws the version so that the memory may be written, unless it is pinned.
  [[nodiscard]] bool try_claim();
  /// For the publisher, after it has written the memory.
  void set_version(Version version);
  /// For the publisher, which has no more use for it. Unless it is pinned, the pages are freed now, although
  /// idle subscribers still map them.
  void discard();
  [[nodiscard]] bool discarded() const;

  /// For a subscriber: returns whether it holds `version`, which it then does until `unpin`.
  [[nodiscard]] bool try_pin(Version version);
  void unpin();

 private:
  static constexpr std::size_t kHeaderBytes = 4096;

  void map(int protection, int flags);

  Address address_;
  std::size_t mapped_bytes_;
  Fd fd_;
  std::byte* mapping_ = nullptr;
};

}  // namespace tensorway::weights
