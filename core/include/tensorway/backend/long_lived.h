#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "tensorway/buffer.h"

namespace tensorway {

/// Device memory that its owner has promised to keep for many transfers, so that another process may map it.
/// It stays allocated for as long as this object lives, which may be longer than the promise lasts.
///
/// The process has one table of these, with a lock of its own. Any thread may use them, under the progress
/// lock too, but not drop them there.
class LongLived {
 public:
  /// Declares those of `buffers` that are on a device and have an owner. Dropping the result withdraws the
  /// declaration. Null if there are none.
  [[nodiscard]] static std::shared_ptr<void> declare(std::span<const Buffer> buffers);

  /// A declaration that stands, and has a buffer with all of these bytes. Null if there is none.
  [[nodiscard]] static std::shared_ptr<LongLived> find(const void* data, std::size_t size);

  /// Has `listener` called, without any lock, at the withdrawal, unless it is gone by then. Returns false if
  /// that has happened already.
  [[nodiscard]] bool on_withdrawal(const std::shared_ptr<std::function<void()>>& listener);

 private:
  void withdraw();

  std::vector<Buffer> buffers_;
  bool withdrawn_ = false;
  std::vector<std::weak_ptr<std::function<void()>>> listeners_;
};

}  // namespace tensorway
