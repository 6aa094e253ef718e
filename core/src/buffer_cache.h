#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <vector>

#include "tensorway/buffer.h"

namespace tensorway::detail {

/// Keeps freed receive buffers warm, because faulting fresh pages in costs several times the copy into them.
/// Has a lock of its own, and is never used under the progress lock.
class BufferCache : public std::enable_shared_from_this<BufferCache> {
 public:
  explicit BufferCache(std::size_t capacity);

  /// Throws `Overloaded`.
  Buffer allocate(std::size_t size);

  /// Frees the buffers that nobody has used since the call before.
  void trim();
  void empty();
  /// Frees everything and keeps nothing from now on.
  void close();

 private:
  /// Blocks of one size, the most recently freed last.
  struct Shelf {
    std::vector<void*> blocks;
    /// How many at the front have lain there since the last trim.
    std::size_t stale = 0;
  };

  void* take(std::size_t block_size);
  void give_back(void* block, std::size_t block_size);

  const std::uint32_t generation_;
  std::mutex mutex_;
  std::size_t capacity_;
  std::size_t held_ = 0;
  std::map<std::size_t, Shelf> shelves_;
};

}  // namespace tensorway::detail
