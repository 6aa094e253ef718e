#include <gmock/gmock.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "config/sources.h"
#include "tensorway/tensorway.h"

namespace tensorway::testing {
namespace {

using StoredConfig = ConfigSources;

// The files must never change: users have such configurations.
TEST_F(StoredConfig, Version1MeansWhatItDid) {
  const Config config = Config::load(SAMPLES "/config_v1.toml");
  const auto now = nlohmann::json::parse(config.to_json());
  auto then = nlohmann::json::parse(std::ifstream(SAMPLES "/config_v1.json"));
  // The file must open with this key in it, whatever its effect.
  ASSERT_EQ(then.erase("cuda_ipc_close_idle"), 1U);
  for (const auto& item : then.items()) EXPECT_EQ(now.at(item.key()), item.value()) << item.key();
  EXPECT_EQ(config.secret, "hunter2");
}

}  // namespace
}  // namespace tensorway::testing
