#include "tensorway/backend/plugin.h"

#include <dlfcn.h>
#include <fmt/format.h>

#include "tensorway/backend/attempt.h"
#include "tensorway/config.h"

namespace tensorway {
namespace {

void* open_library(const std::filesystem::path& file) {
  std::error_code error;
  if (!is_regular_file(file, error))
    throw InvalidArgument(
        fmt::format("cannot load {}: {}", file.string(), error ? error.message() : "it is not a file"));
  // Never closed: its code may be on any thread's stack, or behind any object that it has made. The path is
  // absolute, or the loader would look for a bare name in its own folders.
  if (void* library = dlopen(absolute(file).c_str(), RTLD_NOW | RTLD_LOCAL)) return library;
  std::string cause = dlerror();  // NOLINT(concurrency-mt-unsafe): the text belongs to the thread
  if (cause.find("undefined symbol: _ZN9tensorway") != std::string::npos)
    cause += "; it seems to be built for another version of tensorway";
  throw InvalidArgument(fmt::format("cannot load {}: {}", file.string(), cause));
}

const Plugin& open_plugin(const std::filesystem::path& file) {
  const auto entry =
      reinterpret_cast<decltype(&tensorway_plugin)>(dlsym(open_library(file), "tensorway_plugin"));
  const Plugin* plugin = entry != nullptr ? entry() : nullptr;
  if (plugin != nullptr && plugin->version != kPluginVersion) {
    throw InvalidArgument(
        fmt::format("{} is a plugin of version {}, but this tensorway takes version {}; rebuild it",
                    file.string(), plugin->version, kPluginVersion));
  }
  if (plugin == nullptr || plugin->add_to == nullptr)
    throw InvalidArgument(fmt::format("{} is no plugin: it lacks tensorway_plugin()", file.string()));
  return *plugin;
}

}  // namespace

void load_plugin(const std::filesystem::path& file, Registry& registry) {
  open_plugin(file).add_to(registry);
}

void load_plugins(const Config& config, Registry& registry) {
  for (const std::string& file : config.plugins) {
    const Plugin& plugin = open_plugin(file);
    if (const Failure failure = attempt(ErrorKind::kInvalidArgument, [&] { plugin.add_to(registry); }))
      throw InvalidArgument(fmt::format("the plugin {} cannot add its backends: {}", file, failure->what()));
  }
}

}  // namespace tensorway
