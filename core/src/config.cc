#include "tensorway/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <toml++/toml.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <iterator>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>
#include <system_error>

#include "config_keys.h"
#include "tensorway/backend/plugin.h"
#include "tensorway/error.h"

namespace tensorway {
namespace {

using config_keys::Key;
using config_keys::quote;
using config_keys::Shape;

constexpr std::string_view kFileVariable = "TENSORWAY_CONFIG";
constexpr std::size_t kMaxFileBytes = std::size_t{1} << 20;

/// A value that a user gave, not yet checked.
struct Setting {
  const Key* key = nullptr;
  std::string text;
  /// "FILE:LINE", or the variable.
  std::string origin;
};

template <typename Body>
auto blaming(std::string_view origin, const Body& body) {
  try {
    return body();
  } catch (const InvalidArgument& error) {
    if (origin.empty()) throw;
    throw InvalidArgument(fmt::format("{}: {}", origin, error.what()));
  }
}

std::string read_file(const std::filesystem::path& file) {
  std::string text(kMaxFileBytes + 1, '\0');
  std::ifstream stream(file, std::ios::binary);
  stream.read(text.data(), static_cast<std::streamsize>(text.size()));
  if (!stream.eof()) {
    const std::string cause = stream ? "it is larger than 1 MiB" : std::generic_category().message(errno);
    throw InvalidArgument(fmt::format("cannot read the configuration file \"{}\": {}", file.string(), cause));
  }
  text.resize(stream.gcount());
  return text;
}

/// Whether `line`, counted from 1, may hold a part of the secret: no other key has begun since its name.
bool is_in_secret(const std::string& text, std::size_t line) {
  std::istringstream lines(config_keys::lower(text));
  bool inside = false;
  for (std::string current; line > 0 && std::getline(lines, current); --line) {
    if (current.find('=') != std::string::npos) inside = false;
    if (current.substr(0, current.find('#')).find("secret") != std::string::npos) inside = true;
  }
  return inside;
}

toml::table parse_toml(const std::filesystem::path& file, const std::string& text) {
  try {
    return toml::parse(text);
  } catch (const toml::parse_error& error) {
    const std::size_t line = error.source().begin.line;
    // The parser's own words quote the text at fault.
    const std::string_view cause = is_in_secret(text, line)
                                       ? "details are withheld near the secret; write it as secret = '...'"
                                       : error.description();
    throw InvalidArgument(
        fmt::format("{}:{}: not valid TOML (UTF-8 lines of key = value, strings in quotes): {}",
                    file.string(), line, cause));
  }
}

std::string describe(const toml::node& node) {
  std::ostringstream words;
  words << "a TOML " << node.type();
  return words.str();
}

std::vector<std::string> items_of(const Key& key, const toml::node& node) {
  if (const auto* string = node.as_string()) return config_keys::split_list(string->get());
  if (!node.is_array()) key.refuse(describe(node));
  std::vector<std::string> items;
  for (const toml::node& item : *node.as_array()) {
    if (!item.is_string()) key.refuse("a list that holds " + describe(item));
    items.emplace_back(config_keys::trim(item.as_string()->get()));
  }
  std::erase(items, "");
  return items;
}

/// The value as its environment variable would spell it. Relative paths start at `folder`.
std::string to_text(const Key& key, const toml::node& node, const std::filesystem::path& folder) {
  const Shape shape = key.shape();
  if (shape == Shape::kList || shape == Shape::kPaths) {
    std::string text;
    for (const std::string& item : items_of(key, node))
      text += shape == Shape::kPaths ? config_keys::as_list_item((folder / item).string()) : item + ',';
    return text;
  }
  if (const auto* string = node.as_string()) return string->get();
  if (const auto* integer = node.as_integer();
      integer && (shape == Shape::kNumber || shape == Shape::kFlag)) {
    return fmt::to_string(integer->get());
  }
  if (const auto* real = node.as_floating_point(); real && shape == Shape::kNumber) {
    return fmt::to_string(real->get());
  }
  if (const auto* flag = node.as_boolean(); flag && shape == Shape::kFlag) return fmt::to_string(flag->get());
  key.refuse(describe(node));
}

std::vector<Setting> file_settings(const std::filesystem::path& file, const std::string& text) {
  const toml::table table = parse_toml(file, text);
  std::vector<Setting> settings;
  for (const auto& entry : table) {
    if (config_keys::is_retired(entry.first.str())) continue;
    const std::string origin = fmt::format("{}:{}", file.string(), entry.first.source().begin.line);
    blaming(origin, [&] {
      const Key& key = config_keys::find(entry.first.str());
      for (const Setting& other : settings) {
        if (other.key == &key)
          throw InvalidArgument(fmt::format("{} is also set at {}", key.name(), other.origin));
      }
      settings.push_back({&key, to_text(key, entry.second, file.parent_path()), origin});
    });
  }
  return settings;
}

const Key& key_of_variable(std::string_view variable) {
  std::vector<std::string> valid{std::string(kFileVariable)};
  for (const Key* key : config_keys::all()) {
    if (key->variable() == variable) return *key;
    valid.push_back(key->variable());
  }
  throw InvalidArgument(fmt::format("unknown environment variable {}; valid ones: {}", quote(variable),
                                    fmt::join(valid, ", ")));
}

std::vector<Setting> environment_settings() {
  std::vector<Setting> settings;
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view assignment = *entry;
    const std::size_t equals = assignment.find('=');
    if (!assignment.starts_with(config_keys::kVariablePrefix) || equals == std::string_view::npos) continue;
    const std::string_view variable = assignment.substr(0, equals);
    const std::string_view text = assignment.substr(equals + 1);
    if (variable == kFileVariable || config_keys::trim(text).empty()) continue;
    if (config_keys::is_retired(variable.substr(config_keys::kVariablePrefix.size()))) continue;
    settings.push_back({&key_of_variable(variable), std::string(text), std::string(variable)});
  }
  return settings;
}

std::string dump(const nlohmann::ordered_json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, nlohmann::ordered_json::error_handler_t::replace);
}

/// Includes the value, so that no source is blamed for what code has since assigned to the field.
std::string origin_id(const Key& key, const Config& config) {
  return fmt::format("{}={}", key.name(), dump(key.value(config)));
}

/// Applies the file's settings and then the environment's. Returns their origins by `origin_id`.
std::map<std::string, std::string> adopt(Config& config, std::vector<Setting> settings) {
  std::ranges::move(environment_settings(), std::back_inserter(settings));
  std::map<std::string, std::string> origins;
  for (const Setting& setting : settings) {
    blaming(setting.origin, [&] { setting.key->set(config, setting.text); });
    origins[origin_id(*setting.key, config)] = setting.origin;
  }
  return origins;
}

}  // namespace

Config Config::load() {
  const char* variable = std::getenv(std::string(kFileVariable).c_str());
  const std::filesystem::path file = config_keys::trim(variable != nullptr ? variable : "");
  const std::string text = file.empty() ? "" : blaming(kFileVariable, [&] { return read_file(file); });
  Config config;
  config.origins_ = adopt(config, file_settings(file, text));
  return config;
}

Config Config::load(const std::filesystem::path& file) {
  Config config;
  config.origins_ = adopt(config, file_settings(file, read_file(file)));
  return config;
}

void Config::set(std::string_view key, std::string_view text) {
  if (!config_keys::is_retired(key)) config_keys::find(key).set(*this, text);
}

void Config::validate(const Registry& registry) const {
  const auto origin_of = [this](const Key& key) {
    const auto origin = origins_.find(origin_id(key, *this));
    return origin == origins_.end() ? "" : origin->second;
  };
  Registry extended = registry;
  blaming(origin_of(config_keys::find("plugins")), [&] { load_plugins(*this, extended); });
  for (const Key* key : config_keys::all()) blaming(origin_of(*key), [&] { key->validate(*this, extended); });
}

std::string Config::to_json() const {
  nlohmann::ordered_json object;
  for (const Key* key : config_keys::all()) object[std::string(key->name())] = key->value(*this);
  return dump(object);
}

}  // namespace tensorway
