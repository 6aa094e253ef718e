#pragma once

#include <functional>
#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorway/config.h"

namespace tensorway::config_keys {

using Json = nlohmann::ordered_json;

/// Which TOML values suit a key besides a string, which always does.
enum class Type { kNames, kPaths, kText, kNumber, kFlag };

/// How one setting is read from text and shown. Constant. Errors are `InvalidArgument`, and name the key but
/// not where its value came from.
struct Key {
  std::string_view name;
  Type type;
  /// The values that the key takes, worded to follow "must be".
  std::string expected;
  /// Returns false, and leaves the configuration unchanged, if the text is no such value.
  std::function<bool(Config&, std::string_view)> parse;
  std::function<Json(const Config&)> value;

  void set(Config& config, std::string_view text) const;
  /// Throws "KEY must be ..., not `found`".
  [[noreturn]] void refuse(std::string_view found) const;
};

/// Every key, in the order of the documentation.
std::span<const Key> all();

/// Ignores letter case and surrounding spaces. Throws `InvalidArgument`, listing the valid keys.
const Key& find(std::string_view name);

/// The items between commas, trimmed, without empty ones. A backslash makes a comma, or a backslash, literal.
std::vector<std::string> split_list(std::string_view text);
/// What `split_list` reads as one item, with the comma that ends it.
std::string as_list_item(std::string_view text);

std::string_view trim(std::string_view text);
std::string lower(std::string_view text);
/// A user's text in double quotes, escaped so that it cannot pass for a part of the message around it.
std::string quote(std::string_view text);

}  // namespace tensorway::config_keys
