// libFuzzer's entry points. `--target=NAME` chooses what to fuzz, and the seeds are written into the first
// folder among the arguments. libFuzzer ignores arguments that begin with two dashes.

#include <filesystem>
#include <fstream>
#include <span>

#include "fuzz/target.h"

namespace tensorway::fuzz {
namespace {

Target chosen{};

void choose(std::span<char*> arguments) {
  constexpr std::string_view kOption = "--target=";
  for (const std::string_view argument : arguments) {
    if (argument.starts_with(kOption) && targets().contains(argument.substr(kOption.size())))
      chosen = targets().at(argument.substr(kOption.size()));
  }
  if (chosen.run != nullptr) return;
  std::fprintf(stderr, "choose one of:\n");
  for (const auto& target : targets())
    std::fprintf(stderr, "  --target=%s\n", std::string(target.first).c_str());
  std::exit(2);
}

void write_seeds(std::span<char*> arguments) {
  for (const std::filesystem::path folder : arguments) {
    if (!is_directory(folder)) continue;
    int number = 0;
    for (const std::string& seed : chosen.seeds())
      std::ofstream(folder / ("seed-" + std::to_string(++number))) << seed;
    return;
  }
}

}  // namespace
}  // namespace tensorway::fuzz

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  const std::span<char*> given = std::span(*arguments, *count).subspan(1);
  tensorway::fuzz::choose(given);
  tensorway::fuzz::write_seeds(given);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  tensorway::fuzz::chosen.run({reinterpret_cast<const char*>(data), size});
  return 0;
}
