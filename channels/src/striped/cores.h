#pragma once

#include <cstddef>
#include <filesystem>

namespace tensorway::channels {

/// The cores that this process can keep busy: those of its affinity mask, or fewer if its cgroup (v1 or v2)
/// or one above it has a CPU quota. At least 1. Reads proc/ and sys/ under `root`.
std::size_t usable_cores(const std::filesystem::path& root = "/");

}  // namespace tensorway::channels
