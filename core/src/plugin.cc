#include "tensorway/backend/plugin.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include "tensorway/error.h"

namespace tensorway {

void load_plugin(const std::filesystem::path& file, Registry& registry) {
  // Never closed: its code may be on any thread's stack, or behind any object that it has made.
  void* library = dlopen(file.c_str(), RTLD_NOW | RTLD_LOCAL);
  // NOLINTNEXTLINE(concurrency-mt-unsafe): the text belongs to the thread
  if (library == nullptr)
    throw InvalidArgument(fmt::format("cannot load {}: {}", file.filename().string(), dlerror()));
  const auto entry = reinterpret_cast<decltype(&tensorway_plugin)>(dlsym(library, "tensorway_plugin"));
  const Plugin* plugin = entry != nullptr ? entry() : nullptr;
  if (plugin != nullptr && plugin->version != kPluginVersion) {
    throw InvalidArgument(
        fmt::format("{} is a plugin of version {}, but this tensorway takes version {}; rebuild it",
                    file.string(), plugin->version, kPluginVersion));
  }
  if (plugin == nullptr || plugin->add_to == nullptr)
    throw InvalidArgument(fmt::format("{} is no plugin: it lacks tensorway_plugin()", file.string()));
  plugin->add_to(registry);
}

}  // namespace tensorway
