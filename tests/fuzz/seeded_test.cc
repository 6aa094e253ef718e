// Each fuzz target on its seeds and on mutations of them, without libFuzzer. `--gtest_random_seed` varies
// those.

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "fuzz/target.h"

namespace tensorway::fuzz {
namespace {

void mutate(std::string& input, const std::string& other, std::mt19937& random) {
  const std::size_t place = random() % input.size();
  const std::size_t size = 1 + random() % 24;
  switch (random() % 8) {
    case 0:
      if (size < input.size()) input.erase(place, size);
      break;
    case 1:
      input.insert(place, other, random() % other.size(), 4 * size);
      break;
    case 2:
      input.replace(place, size % 8, size % 8, '\xff');
      break;
    case 3:
      input[place] = static_cast<char>(random() % 12);
      break;
    default:
      input[place] = static_cast<char>(input[place] ^ 1 << random() % 8);
  }
}

std::vector<std::string> target_names() {
  std::vector<std::string> names;
  for (const auto& entry : targets()) names.emplace_back(entry.first);
  return names;
}

class Fuzz : public testing::TestWithParam<std::string> {};

TEST_P(Fuzz, KeepsItsPromises) {
  const Target& target = targets().at(GetParam());
  const std::vector<std::string> seeds = target.seeds();
  std::mt19937 random(GTEST_FLAG_GET(random_seed));
  int accepted = 0;
  for (const std::string& seed : seeds) target.run(seed);
  for (int run = 0; run < target.short_run; ++run) {
    std::string input = seeds[run % seeds.size()];
    for (int changes = 1 + run % 3; changes > 0; --changes)
      mutate(input, seeds[random() % seeds.size()], random);
    accepted += target.run(input) ? 1 : 0;
  }
  EXPECT_GT(accepted, target.short_run / 20) << "the seeds no longer match the format";
  EXPECT_LT(accepted, target.short_run);
}

INSTANTIATE_TEST_SUITE_P(Seeded, Fuzz, testing::ValuesIn(target_names()),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace tensorway::fuzz
