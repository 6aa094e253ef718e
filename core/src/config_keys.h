#pragma once

#include <nlohmann/json_fwd.hpp>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "tensorway/config.h"

namespace tensorway::config_keys {

/// Which TOML values suit a key besides a string, which always does.
enum class Shape { kList, kPaths, kText, kNumber, kFlag };

/// One setting: how it is read, checked and shown. Immutable. Errors are `InvalidArgument`, and name the key
/// but not where its value came from.
class Key {
 public:
  Key(std::string_view name, Shape shape) : name_(name), shape_(shape) {}
  virtual ~Key() = default;

  [[nodiscard]] std::string_view name() const { return name_; }
  [[nodiscard]] Shape shape() const { return shape_; }
  [[nodiscard]] std::string variable() const;

  /// Leaves `config` as it was if `text` is refused.
  virtual void set(Config& config, std::string_view text) const = 0;
  virtual void validate(const Config& /*config*/, const Registry& /*registry*/) const {}
  [[nodiscard]] virtual nlohmann::ordered_json value(const Config& config) const = 0;

  /// Throws "KEY must be ..., not `found`".
  [[noreturn]] void refuse(std::string_view found) const;

 private:
  /// What the key takes, worded to follow "must be".
  [[nodiscard]] virtual std::string expected() const = 0;

  std::string_view name_;
  Shape shape_;
};

inline constexpr std::string_view kVariablePrefix = "TENSORWAY_";

/// Every key, in the order of the documentation.
std::span<const Key* const> all();

/// Whether it is a key of an earlier release that has no effect now. Stored configurations may still have it.
bool is_retired(std::string_view name);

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
