#pragma once

#include <atomic>
#include <map>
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
  void trim() { free_idle(/*all=*/false); }
  void empty() { free_idle(/*all=*/true); }
  /// Frees everything and keeps nothing from now on.
  void close();

 private:
  /// Blocks of one size, the most recently freed last.
  struct FreeList {
    std::vector<void*> blocks;
    /// How many at the front have been unused since the last trim.
    std::size_t stale = 0;
  };

  void* take(std::size_t block_size);
  void give_back(void* block, std::size_t block_size);
  void free_idle(bool all);

  const std::uint32_t generation_;
  std::mutex mutex_;
  /// In bytes, like `cached_`.
  std::atomic<std::size_t> capacity_;
  std::size_t cached_ = 0;
  std::map<std::size_t, FreeList> free_lists_;
};

}  // namespace tensorway::detail
