#pragma once

#include <memory>

#include "tensorway/backend/transport.h"

namespace tensorway::transports {

std::shared_ptr<const Transport> tcp();
std::shared_ptr<const Transport> shm();
std::shared_ptr<const Transport> tls();

}  // namespace tensorway::transports
