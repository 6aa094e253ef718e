#pragma once

#include <map>

#include "gpu.h"

namespace tensorway::cuda {

/// Keeps freed blocks of a GPU's memory, or of pinned memory, for reuse, because giving one back to the
/// driver waits for the whole device. Once more than its limit is idle, it frees down to half of that in the
/// background. Never destroyed. Has a lock of its own, which it never holds while it allocates or frees.
class BlockCache {
 public:
  BlockCache(Gpu& gpu, bool pinned) : gpu_(gpu), pinned_(pinned) {}

  /// Waits for the device only if memory has run out. Throws `Overloaded`.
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

  /// The key of the retired blocks' list, which `take` never uses and `trim` empties first.
  static constexpr std::size_t kRetired = SIZE_MAX;

  void* allocate(std::size_t size);
  void add_idle(std::size_t key, Idle idle);

  Gpu& gpu_;
  const bool pinned_;
  const std::size_t most_idle_bytes_ = pinned_ ? std::size_t{256} << 20 : std::size_t{1} << 30;
  /// Held while blocks are on their way to the driver, so that whoever needs their room can wait for it.
  std::mutex freeing_;
  std::mutex mutex_;
  /// By rounded size, largest first. In each list, the most recently freed block is last.
  std::map<std::size_t, std::vector<Idle>, std::greater<>> free_lists_;
  std::size_t idle_bytes_ = 0;
  bool trim_due_ = false;
};

}  // namespace tensorway::cuda
