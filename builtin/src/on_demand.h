#pragma once

#include <memory>
#include <string_view>

#include "tensorway/backend/channel.h"

namespace tensorway::builtin {

/// What routing has to know about a channel before its plugin is loaded.
struct ChannelPlugin {
  std::string_view name;
  Reach reach = Reach::kNetwork;
  bool (*carries)(DeviceType source, DeviceType target) = nullptr;
  /// What the build must find to make the plugin.
  std::string_view needs;
};

/// Stands for the channel of that name in `tensorway/NAME.so` beside this library, which it loads at first
/// use.
std::shared_ptr<const ChannelFactory> on_demand(const ChannelPlugin& plugin);

/// Likewise, from `tensorway/cuda.so`.
DeviceDriver& cuda_driver();
bool cuda_driver_is_loaded();

}  // namespace tensorway::builtin
