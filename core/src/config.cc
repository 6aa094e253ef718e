#include "tensorway/config.h"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <toml++/toml.h>
#include <unistd.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>

#include "config_keys.h"
#include "tensorway/backend/plugin.h"
#include "tensorway/error.h"
#include "tensorway/network.h"

namespace tensorway {
namespace {

using config_keys::Json;
using config_keys::Key;
using config_keys::trim;
using config_keys::Type;

constexpr std::string_view kVariablePrefix = "TENSORWAY_";
constexpr const char* kFileVariable = "TENSORWAY_CONFIG";
constexpr std::size_t kMaxFileBytes = std::size_t{1} << 20;

/// Whether `name` is a key of an earlier release. It has no effect, but stored configurations may have it.
bool is_retired(std::string_view name) { return config_keys::lower(trim(name)) == "cuda_ipc_close_idle"; }

/// Puts `origin`, such as "FILE:LINE" or a variable's name, in front of the error that `body` throws.
auto with_origin(std::string_view origin, const auto& body) {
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
  return (std::ostringstream() << "a TOML " << node.type()).str();
}

/// The value as its environment variable would spell it. Relative paths start at `folder`.
std::string to_text(const Key& key, const toml::node& node, const std::filesystem::path& folder) {
  if (node.is_string() && key.type != Type::kPaths) return node.ref<std::string>();
  if (node.is_integer() && (key.type == Type::kNumber || key.type == Type::kFlag))
    return fmt::to_string(node.ref<std::int64_t>());
  if (node.is_floating_point() && key.type == Type::kNumber) return fmt::to_string(node.ref<double>());
  if (node.is_boolean() && key.type == Type::kFlag) return fmt::to_string(node.ref<bool>());

  std::vector<std::string> items;
  if (node.is_string()) {
    items = config_keys::split_list(node.ref<std::string>());
  } else if (node.is_array() && (key.type == Type::kNames || key.type == Type::kPaths)) {
    for (const toml::node& item : *node.as_array()) {
      if (!item.is_string()) key.refuse("a list that holds " + describe(item));
      if (!trim(item.ref<std::string>()).empty()) items.emplace_back(trim(item.ref<std::string>()));
    }
  } else {
    key.refuse(describe(node));
  }
  std::string text;
  for (const std::string& item : items)
    text += key.type == Type::kPaths ? config_keys::as_list_item((folder / item).string()) : item + ',';
  return text;
}

std::string dump(const Json& value) {
  return value.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

/// Likewise for what `Key::value` gives.
std::string to_text(const Json& value) {
  if (!value.is_array()) return value.is_string() ? value.get<std::string>() : dump(value);
  std::string text;
  for (const Json& item : value) text += config_keys::as_list_item(item.get<std::string>());
  return text;
}

const Key& key_of_variable(std::string_view variable) {
  std::vector<std::string> valid{kFileVariable};
  for (const Key& key : config_keys::all()) {
    std::string& name = valid.emplace_back(kVariablePrefix);
    for (const char c : key.name) name += c >= 'a' && c <= 'z' ? static_cast<char>(c - 'a' + 'A') : c;
    if (name == variable) return key;
  }
  throw InvalidArgument(fmt::format("unknown environment variable {}; valid ones: {}",
                                    config_keys::quote(variable), fmt::join(valid, ", ")));
}

/// The index into `Config::origins_`. It includes the value, so that errors do not point to a file or
/// variable for what code has since assigned to the field.
std::string origin_id(const Key& key, const Config& config) {
  return fmt::format("{}={}", key.name, dump(key.value(config)));
}

}  // namespace

Config Config::load() {
  const char* variable = std::getenv(kFileVariable);
  const std::filesystem::path file = trim(variable != nullptr ? variable : "");
  return {file, file.empty() ? "" : with_origin(kFileVariable, [&] { return read_file(file); })};
}

Config Config::load(const std::filesystem::path& file) { return {file, read_file(file)}; }

Config::Config(const std::filesystem::path& file, const std::string& contents) {
  std::map<const Key*, std::string> seen;
  const toml::table table = parse_toml(file, contents);
  for (const auto& entry : table) {
    if (is_retired(entry.first.str())) continue;
    const std::string origin = fmt::format("{}:{}", file.string(), entry.first.source().begin.line);
    with_origin(origin, [&] {
      const Key& key = config_keys::find(entry.first.str());
      if (!seen.emplace(&key, origin).second)
        throw InvalidArgument(fmt::format("{} is also set at {}", key.name, seen[&key]));
      key.set(*this, to_text(key, entry.second, file.parent_path()));
      origins_[origin_id(key, *this)] = origin;
    });
  }
  for (char** entry = environ; entry != nullptr && *entry != nullptr; ++entry) {
    const std::string_view assignment = *entry;
    const std::size_t equals = assignment.find('=');
    if (!assignment.starts_with(kVariablePrefix) || equals == std::string_view::npos) continue;
    const std::string_view variable = assignment.substr(0, equals);
    const std::string_view text = assignment.substr(equals + 1);
    if (variable == kFileVariable || trim(text).empty()) continue;
    if (is_retired(variable.substr(kVariablePrefix.size()))) continue;
    const Key& key = key_of_variable(variable);
    with_origin(variable, [&] { key.set(*this, text); });
    origins_[origin_id(key, *this)] = variable;
  }
}

void Config::set(std::string_view key, std::string_view text) {
  if (!is_retired(key)) config_keys::find(key).set(*this, text);
}

void Config::validate(const Registry& registry) const {
  const auto check = [this](std::string_view name, const std::function<void()>& body) {
    const auto origin = origins_.find(origin_id(config_keys::find(name), *this));
    with_origin(origin == origins_.end() ? "" : origin->second, body);
  };
  // A value that code has assigned is valid if it could have been given as text.
  Config scratch;
  for (const Key& key : config_keys::all()) key.set(scratch, to_text(key.value(*this)));

  Registry extended = registry;
  check("plugins", [&] { load_plugins(*this, extended); });
  for (const std::string& name : transports) check("transports", [&] { (void)extended.transport(name); });
  for (const std::string& name : channels) check("channels", [&] { (void)extended.channel(name); });
  if (!interface.empty()) check("interface", [&] { interface_address(interface); });
}

std::string Config::to_json() const {
  Json object;
  for (const Key& key : config_keys::all()) object[std::string(key.name)] = key.value(*this);
  return dump(object);
}

}  // namespace tensorway
