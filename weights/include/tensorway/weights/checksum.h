#pragma once

#include <cstdint>

#include "tensorway/backend/wire.h"

namespace tensorway::weights {

/// Detects accidental changes, at the speed of memory. It is not cryptographic, and the same on every CPU.
std::uint64_t checksum(Bytes bytes);

}  // namespace tensorway::weights
