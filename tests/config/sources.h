#pragma once

#include <gtest/gtest.h>
#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <string_view>
#include <vector>

namespace tensorway::testing {

/// Gives a test an environment without `TENSORWAY_*` variables, and a configuration file of its own.
class ConfigSources : public ::testing::Test {
 protected:
  ConfigSources() { clear_variables(); }

  ~ConfigSources() override {
    clear_variables();
    std::filesystem::remove(file_);
  }

  /// Replaces the file's contents, and gives its path.
  const std::string& write(std::string_view text) const {
    std::ofstream(file_, std::ios::binary) << text;
    return file_;
  }

  static void set_variable(const std::string& name, const std::string& value) {
    setenv(name.c_str(), value.c_str(), /*replace=*/1);
  }

  static void clear_variables() {
    std::vector<std::string> names;
    for (char** entry = environ; *entry != nullptr; ++entry) {
      const std::string_view assignment = *entry;
      if (assignment.starts_with("TENSORWAY_"))
        names.emplace_back(assignment.substr(0, assignment.find('=')));
    }
    for (const std::string& name : names) unsetenv(name.c_str());
  }

  const std::string file_ = ::testing::TempDir() + "tensorway test " + std::to_string(getpid()) + ".toml";
};

}  // namespace tensorway::testing
