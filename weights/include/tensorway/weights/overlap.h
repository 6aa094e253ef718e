#pragma once

#include "tensorway/weights/array.h"

namespace tensorway::weights {

/// Throws `InvalidArgument`, naming the tensors, if any byte belongs to two elements of the targets. Targets
/// with the same `view_key` count as one, and views that interleave, like the columns of a matrix, are fine.
void check_no_overlap(std::span<const Array> targets);

}  // namespace tensorway::weights
