#pragma once

#include "tensorway/context.h"

namespace tensorway::tools {

Buffer allocate_on(Device device, Context& context, std::size_t size);

/// A buffer on any device, with a way for the host to get at its contents. Belongs to one thread.
struct MirroredBuffer {
  MirroredBuffer(Context& context, Device device, std::size_t size);

  /// These wait for the copy. On the CPU the two buffers are one, and there is none.
  void upload() const;
  void download() const;

  Buffer buffer;
  Buffer on_host;
};

/// In GB/s, each from the call until an event says that the copy is over.
struct CopyRates {
  double on_device = 0;
  /// The slower of the two directions.
  double pinned = 0;
};

/// What the device does without tensorway, for comparison.
CopyRates time_copies(Context& context, Device device, std::size_t size);

}  // namespace tensorway::tools
