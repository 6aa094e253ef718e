#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <vector>

#include "tensorway/device.h"

namespace tensorway::cuda {

/// Keeps freed blocks of one kind of memory for reuse, because giving one back to the driver waits for the
/// whole device. That happens only when a new block is needed while `most_idle` bytes lie unused, or memory
/// has run out. Has a lock of its own, which it never holds across an allocation.
class BlockCache {
 public:
  struct Source {
    /// Throws `Overloaded`.
    std::function<void*(std::size_t size)> allocate;
    std::function<void(void* block)> free;
    std::size_t most_idle = 0;
  };

  explicit BlockCache(Source source) : source_(std::move(source)) {}

  void* take(std::size_t size);
  /// The block is handed out again once all of `last_uses` are done.
  void give_back(void* block, std::size_t size, std::vector<std::shared_ptr<Event>> last_uses);

 private:
  struct Idle {
    void* block = nullptr;
    std::vector<std::shared_ptr<Event>> last_uses;
  };

  void free_idle();

  const Source source_;
  std::mutex mutex_;
  /// By rounded size, the most recently freed last.
  std::map<std::size_t, std::vector<Idle>> shelves_;
  std::size_t idle_bytes_ = 0;
};

}  // namespace tensorway::cuda
