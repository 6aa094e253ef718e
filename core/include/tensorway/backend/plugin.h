#pragma once

#include <cstdint>
#include <filesystem>

#include "tensorway/registry.h"

namespace tensorway {

/// Rises with every change that a compiled backend would notice: to the headers in this folder, or to those
/// that they include.
inline constexpr std::uint32_t kPluginVersion = 3;

struct Plugin {
  /// Stays the first field in every version.
  std::uint32_t version = kPluginVersion;
  /// Adds the plugin's backends. May throw `InvalidArgument` to say why there are none on this machine.
  void (*add_to)(Registry& registry) = nullptr;
};

/// Loads a shared library, for good, and adds its backends. Blocks. Throws `InvalidArgument`.
void load_plugin(const std::filesystem::path& file, Registry& registry);

/// Likewise for each of `config.plugins`. A context or an agent does this itself, to its own copy of the
/// registry that it is given.
void load_plugins(const Config& config, Registry& registry);

}  // namespace tensorway

/// What a plugin defines.
extern "C" [[gnu::visibility("default")]] const tensorway::Plugin* tensorway_plugin();
