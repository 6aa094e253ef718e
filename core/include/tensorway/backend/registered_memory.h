#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "tensorway/buffer.h"

namespace tensorway {

/// Device memory that its owner has registered for many transfers, so that another process may map it. The
/// memory stays allocated while this object lives, which may be longer than the registration lasts.
///
/// The process has one table of these, with a lock of its own. Any thread may use them, under the progress
/// lock too, but not drop them there.
class RegisteredMemory {
 public:
  /// Registers those of `buffers` that are on a device and have an owner, until the result is dropped. Null
  /// if there are none.
  [[nodiscard]] static std::shared_ptr<void> declare(std::span<const Buffer> buffers);

  /// A current registration with a buffer that holds all of these bytes. Null if there is none.
  [[nodiscard]] static std::shared_ptr<RegisteredMemory> find(const void* data, std::size_t size);

  /// Calls `listener`, if it still exists and without any lock, when the registration ends. Returns false if
  /// it has ended already.
  [[nodiscard]] bool on_unregister(const std::shared_ptr<std::function<void()>>& listener);

 private:
  void unregister();

  std::vector<Buffer> buffers_;
  bool unregistered_ = false;
  std::vector<std::weak_ptr<std::function<void()>>> listeners_;
};

}  // namespace tensorway
