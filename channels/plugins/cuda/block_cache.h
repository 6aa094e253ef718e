#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "tensorway/device.h"

namespace tensorway::cuda {

/// Keeps freed blocks of one kind of memory for reuse, because giving one back to the driver waits for the
/// whole device. Once over `most_idle` bytes lie unused, it gives half of that back in the background. Never
/// destroyed. Has a lock of its own, which it never holds while it allocates or frees.
class BlockCache {
 public:
  struct Source {
    Device device;
    /// Throws `Overloaded`.
    std::function<void*(std::size_t size)> allocate;
    std::function<void(void* block)> free;
    std::size_t most_idle = 0;
  };

  explicit BlockCache(Source source) : source_(std::move(source)) {}

  /// Waits for the device only if memory has run out.
  void* take(std::size_t size);
  /// The block is handed out again once all of `last_uses` are done.
  void give_back(void* block, std::size_t size, std::vector<std::shared_ptr<Event>> last_uses);
  /// For a block that an unknown stream may still use. Only freeing it, which waits for the device, is safe.
  void retire(void* block, std::size_t size);

  /// Frees idle blocks until at most `keep` bytes are left, and returns whether that could be done: a block
  /// with unfinished uses stays.
  bool trim(std::size_t keep);
  [[nodiscard]] bool empty();

 private:
  struct Idle {
    void* block = nullptr;
    std::size_t size = 0;
    std::vector<std::shared_ptr<Event>> last_uses;

    [[nodiscard]] bool unused() const;
  };

  /// The shelf that `take` never looks at, and `trim` first.
  static constexpr std::size_t kRetired = SIZE_MAX;

  void shelve(std::size_t shelf, Idle idle);

  const Source source_;
  /// Held while blocks are on their way to the driver, so that whoever needs their room can wait for it.
  std::mutex freeing_;
  std::mutex mutex_;
  /// By rounded size, largest first; on each, the most recently freed last.
  std::map<std::size_t, std::vector<Idle>, std::greater<>> shelves_;
  std::size_t idle_bytes_ = 0;
  bool trim_due_ = false;
};

}  // namespace tensorway::cuda
