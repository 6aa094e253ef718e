// A plugin for the next version of tensorway.

#include <cstdlib>

#include "tensorway/backend/plugin.h"

const tensorway::Plugin* tensorway_plugin() {
  static const tensorway::Plugin plugin{.version = tensorway::kPluginVersion + 1,
                                        .add_to = [](tensorway::Registry& /*registry*/) { std::abort(); }};
  return &plugin;
}
