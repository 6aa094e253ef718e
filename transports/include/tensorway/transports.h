#pragma once

#include <memory>

#include "tensorway/backend/transport.h"

namespace tensorway::transports {

std::shared_ptr<const Transport> tcp();
std::shared_ptr<const Transport> shm();

}  // namespace tensorway::transports
