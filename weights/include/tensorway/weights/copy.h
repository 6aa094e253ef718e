#pragma once

#include <span>

#include "tensorway/registry.h"
#include "tensorway/weights/array.h"
#include "tensorway/weights/parallel.h"

namespace tensorway::weights {

/// Elements in memory. It owns nothing.
struct View {
  std::byte* data = nullptr;
  ElementType type;
  /// In bytes. Empty means row-major order without gaps.
  std::span<const std::int64_t> strides{};
  Device device{};
};

/// A copy that also casts, if the types differ. At most one side is on a GPU.
struct Copy {
  std::span<const std::int64_t> shape;
  View to;
  View from;
};

enum class Stores : std::uint8_t {
  kCached,
  /// Past the CPU's caches, which is faster for memory that will not be read soon.
  kNonTemporal,
};

/// Returns when all have ended, on the GPUs too. The bytes to and from GPUs pass through one pinned buffer,
/// so keep a batch to a few MiB.
void copy_all(std::span<const Copy> copies, Stores stores, const Registry& registry);

/// Returns when the streams of those arrays that are on a GPU have done the work that they have now.
void wait_for_streams(std::span<const Array> arrays, const Registry& registry, const StopCheck& check);

}  // namespace tensorway::weights
