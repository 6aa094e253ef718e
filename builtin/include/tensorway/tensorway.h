#pragma once

#include "tensorway/context.h"
#include "tensorway/network.h"

namespace tensorway {

/// Every backend that comes with tensorway, and the CUDA driver. The plugins among them load at first use.
Registry builtin_registry();

}  // namespace tensorway
