#pragma once

#include "tensorway/device.h"

namespace tensorway::fuzz {

/// Two GPUs whose memory is the host's and whose work is done at once. It has no state.
DeviceDriver& fake_driver();

}  // namespace tensorway::fuzz
