#pragma once

#include "tensorway/context.h"
#include "tensorway/network.h"

namespace tensorway {

/// The transports `tcp` and `shm`, and the channels `basic`, `shm`, `cma` and `local`.
Registry builtin_registry();

}  // namespace tensorway
