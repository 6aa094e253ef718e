#include "striped/cores.h"

#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <fstream>
#include <string>
#include <thread>

namespace tensorway::channels {
namespace {

/// The quota of one cgroup in whole cores. No quota reads as "max" in v2, and as -1 in v1.
std::size_t quota_of(const std::filesystem::path& cgroup) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream(cgroup / "cpu.max") >> quota >> period)) {
    std::ifstream(cgroup / "cpu.cfs_quota_us") >> quota;
    std::ifstream(cgroup / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? static_cast<std::size_t>(quota / period) : SIZE_MAX;
}

}  // namespace

std::size_t usable_cores(const std::filesystem::path& root) {
  cpu_set_t mask;
  std::size_t cores = sched_getaffinity(getpid(), sizeof mask, &mask) == 0
                          ? static_cast<std::size_t>(CPU_COUNT(&mask))
                          : std::thread::hardware_concurrency();

  // Each line is "number:controllers:path", and that of v2 names no controllers.
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string number, controllers, path;
       getline(getline(getline(lines, number, ':'), controllers, ':'), path);) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // A container may see its own cgroup at the top, and then none of the folders in `path`.
    std::filesystem::path cgroup = root / "sys/fs/cgroup" / controllers;
    cores = std::min(cores, quota_of(cgroup));
    for (const auto& folder : std::filesystem::path(path).relative_path())
      cores = std::min(cores, quota_of(cgroup /= folder));
  }
  return std::max<std::size_t>(cores, 1);
}

}  // namespace tensorway::channels
