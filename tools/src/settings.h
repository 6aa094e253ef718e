#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "tensorway/config.h"
#include "tensorway/registry.h"

/// Option handling that the subcommands share. Errors are `InvalidArgument`.
namespace tensorway::tools {

/// From `file` if there is one, else from `TENSORWAY_CONFIG`.
Config load_config(const std::optional<std::string>& file);

/// The built-in backends and those of the plugins, for looking up. Validates `config`.
Registry all_backends(const Config& config);

Device parse_device(const std::string& text);

/// Throws unless this machine has the memory to move `size` bytes between two of its processes.
void check_fits_memory(std::size_t size);

}  // namespace tensorway::tools
