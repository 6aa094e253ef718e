#pragma once

#include <memory>

#include "tensorway/backend/channel.h"

namespace tensorway::channels {

std::shared_ptr<const ChannelFactory> basic();
std::shared_ptr<const ChannelFactory> striped();
/// `transport` is the one registered as "shm", which both of these run beside.
std::shared_ptr<const ChannelFactory> shm(std::shared_ptr<const Transport> transport);
std::shared_ptr<const ChannelFactory> cma(std::shared_ptr<const Transport> transport);
std::shared_ptr<const ChannelFactory> local();

}  // namespace tensorway::channels
