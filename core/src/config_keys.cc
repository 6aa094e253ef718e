#include "config_keys.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <limits>
#include <nlohmann/json.hpp>
#include <optional>
#include <utility>
#include <vector>

#include "tensorway/error.h"
#include "tensorway/network.h"
#include "tensorway/registry.h"

namespace tensorway::config_keys {
namespace {

using Json = nlohmann::ordered_json;

template <typename T>
using Word = std::pair<std::string_view, T>;

template <typename T, std::size_t N>
std::optional<T> look_up(const std::array<Word<T>, N>& words, std::string_view text) {
  const std::string wanted = lower(trim(text));
  for (const auto& [word, meaning] : words) {
    if (word == wanted) return meaning;
  }
  return std::nullopt;
}

/// A number, or NaN if the text starts with none, and what follows it.
struct Quantity {
  // Wide enough to hold every `size_t` exactly.
  long double number = std::numeric_limits<long double>::quiet_NaN();
  std::string_view unit;
};

Quantity read_quantity(std::string_view text) {
  text = trim(text);
  Quantity quantity;
  // libstdc++ 12 reads on to a terminator, whatever end it is given.
  const std::string terminated(text);
  const char* const start = terminated.data();
  const char* const rest = std::from_chars(start, start + text.size(), quantity.number).ptr;
  quantity.unit = trim(text.substr(rest - start));
  return quantity;
}

class BackendsKey final : public Key {
 public:
  BackendsKey(std::string_view name, std::vector<std::string> Config::*field, BackendKind kind)
      : Key(name, Shape::kList), field_(field), kind_(kind) {}

  void set(Config& config, std::string_view text) const override {
    std::vector<std::string> names = split_list(lower(text));
    check(names);
    config.*field_ = std::move(names);
  }

  void validate(const Config& config, const Registry& registry) const override {
    check(config.*field_);
    for (const std::string& backend : config.*field_) {
      if (kind_ == BackendKind::kTransport) {
        static_cast<void>(registry.transport(backend));
      } else {
        static_cast<void>(registry.channel(backend));
      }
    }
  }

  Json value(const Config& config) const override { return config.*field_; }

 private:
  std::string expected() const override { return "a list of one or more names, best first"; }

  void check(const std::vector<std::string>& names) const {
    if (names.empty()) refuse("empty");
    for (auto item = names.begin(); item != names.end(); ++item) {
      if (std::find(names.begin(), item, *item) != item) {
        throw InvalidArgument(fmt::format("{} lists {} twice", name(), quote(*item)));
      }
    }
  }

  std::vector<std::string> Config::*field_;
  BackendKind kind_;
};

/// `Config::validate` loads them, because the other keys may name their backends.
class PluginsKey final : public Key {
 public:
  explicit PluginsKey(std::string_view name) : Key(name, Shape::kPaths) {}

  void set(Config& config, std::string_view text) const override {
    std::vector<std::string> files;
    for (const std::string& item : split_list(text)) {
      if (item.find('\0') != std::string::npos) refuse(quote(item));
      // The program may change its directory before it makes a context.
      std::error_code no_directory;
      const std::string file = std::filesystem::absolute(item, no_directory);
      if (std::ranges::find(files, file) != files.end())
        throw InvalidArgument(fmt::format("{} lists {} twice", name(), quote(item)));
      files.push_back(no_directory ? item : file);
    }
    config.plugins = std::move(files);
  }

  Json value(const Config& config) const override { return config.plugins; }

 private:
  std::string expected() const override { return "a list of paths of shared libraries"; }
};

class InterfaceKey final : public Key {
 public:
  explicit InterfaceKey(std::string_view name) : Key(name, Shape::kText) {}

  void set(Config& config, std::string_view text) const override { config.interface = trim(text); }

  void validate(const Config& config, const Registry& /*registry*/) const override {
    if (!config.interface.empty()) interface_address(config.interface);
  }

  Json value(const Config& config) const override { return config.interface; }

 private:
  std::string expected() const override { return "a string that names a network interface"; }
};

class SecretKey final : public Key {
 public:
  explicit SecretKey(std::string_view name) : Key(name, Shape::kText) {}

  void set(Config& config, std::string_view text) const override { config.secret = text; }
  Json value(const Config& config) const override { return config.secret.empty() ? "" : "(withheld)"; }

 private:
  std::string expected() const override { return "a string"; }
};

class TextKey final : public Key {
 public:
  TextKey(std::string_view name, std::string Config::*field) : Key(name, Shape::kText), field_(field) {}

  void set(Config& config, std::string_view text) const override { config.*field_ = trim(text); }
  Json value(const Config& config) const override { return config.*field_; }

 private:
  std::string expected() const override { return "a string"; }

  std::string Config::*field_;
};

class LogKey final : public Key {
 public:
  explicit LogKey(std::string_view name) : Key(name, Shape::kText) {}

  void set(Config& config, std::string_view text) const override {
    const std::optional<LogLevel> level = look_up(kLevels, text);
    if (!level) refuse(quote(text));
    config.log = *level;
  }

  void validate(const Config& config, const Registry& /*registry*/) const override {
    if (value(config).is_number()) refuse(value(config).dump());
  }

  Json value(const Config& config) const override {
    for (const auto& [word, level] : kLevels) {
      if (level == config.log) return word;
    }
    return static_cast<int>(config.log);
  }

 private:
  static constexpr auto kLevels = std::to_array<Word<LogLevel>>({{"debug", LogLevel::kDebug},
                                                                 {"info", LogLevel::kInfo},
                                                                 {"warning", LogLevel::kWarning},
                                                                 {"warn", LogLevel::kWarning},
                                                                 {"error", LogLevel::kError},
                                                                 {"off", LogLevel::kOff}});

  std::string expected() const override { return "one of debug, info, warning, error, off"; }
};

class FlagKey final : public Key {
 public:
  FlagKey(std::string_view name, bool Config::*field) : Key(name, Shape::kFlag), field_(field) {}

  void set(Config& config, std::string_view text) const override {
    const std::optional<bool> flag = look_up(kWords, text);
    if (!flag) refuse(quote(text));
    config.*field_ = *flag;
  }

  Json value(const Config& config) const override { return config.*field_; }

 private:
  static constexpr auto kWords = std::to_array<Word<bool>>({{"true", true},
                                                            {"false", false},
                                                            {"yes", true},
                                                            {"no", false},
                                                            {"on", true},
                                                            {"off", false},
                                                            {"1", true},
                                                            {"0", false}});

  std::string expected() const override { return "true or false"; }

  bool Config::*field_;
};

/// A field of type `Stored`, which users write as a number of `Unit`s.
template <typename Stored, typename Unit>
class DurationKey final : public Key {
 public:
  DurationKey(std::string_view name, Stored Config::*field, Stored min, Stored max)
      : Key(name, Shape::kNumber), field_(field), min_(min), max_(max) {}

  void set(Config& config, std::string_view text) const override {
    const Quantity quantity = read_quantity(text);
    const InUnits given(static_cast<double>(quantity.number));
    if (!quantity.unit.empty() || !allows(given)) refuse(quote(text));
    config.*field_ = std::chrono::round<Stored>(given);
  }

  void validate(const Config& config, const Registry& /*registry*/) const override {
    if (!allows(config.*field_)) refuse(value(config).dump());
  }

  Json value(const Config& config) const override {
    const double count = InUnits(config.*field_).count();
    const bool whole = allows(config.*field_) && count == std::floor(count);
    return whole ? Json(static_cast<std::int64_t>(count)) : Json(count);
  }

 private:
  using InUnits = std::chrono::duration<double, Unit>;

  // Compares counts, because chrono's `>=` is "not less", which NaN would pass.
  bool allows(InUnits given) const {
    return given.count() >= InUnits(min_).count() && given.count() <= InUnits(max_).count();
  }

  std::string expected() const override {
    return fmt::format("a number from {} to {}", InUnits(min_).count(), InUnits(max_).count());
  }

  Stored Config::*field_;
  Stored min_;
  Stored max_;
};

enum class Counts { kThings, kBytes };
constexpr std::size_t kUnbounded = std::numeric_limits<std::size_t>::max();

class CountKey final : public Key {
 public:
  CountKey(std::string_view name, std::size_t Config::*field, Counts counts, std::size_t min, std::size_t max)
      : Key(name, Shape::kNumber), field_(field), counts_(counts), min_(min), max_(max) {}

  void set(Config& config, std::string_view text) const override {
    auto [number, unit] = read_quantity(text);
    if (!unit.empty()) {
      const std::optional<double> factor = look_up(kUnits, unit);
      if (counts_ != Counts::kBytes || !factor) refuse(quote(text));
      number = std::round(number * *factor);
    }
    if (!allows(number) || number != std::floor(number)) refuse(quote(text));
    config.*field_ = static_cast<std::size_t>(number);
  }

  void validate(const Config& config, const Registry& /*registry*/) const override {
    if (!allows(config.*field_)) refuse(value(config).dump());
  }

  Json value(const Config& config) const override { return config.*field_; }

 private:
  static constexpr auto kUnits = std::to_array<Word<double>>({{"b", 1},
                                                              {"kb", 1e3},
                                                              {"mb", 1e6},
                                                              {"gb", 1e9},
                                                              {"tb", 1e12},
                                                              {"kib", 0x1p10},
                                                              {"mib", 0x1p20},
                                                              {"gib", 0x1p30},
                                                              {"tib", 0x1p40}});

  bool allows(long double number) const { return number >= min_ && number <= max_; }

  std::string expected() const override {
    const std::string range =
        max_ == kUnbounded ? fmt::format("of at least {}", min_) : fmt::format("from {} to {}", min_, max_);
    return counts_ == Counts::kBytes ? fmt::format("a size {} (in bytes, or with a unit as in 64MiB)", range)
                                     : fmt::format("a whole number {}", range);
  }

  std::size_t Config::*field_;
  Counts counts_;
  std::size_t min_;
  std::size_t max_;
};

}  // namespace

std::span<const Key* const> all() {
  using namespace std::chrono_literals;
  using Microseconds = DurationKey<std::chrono::microseconds, std::micro>;
  using Seconds = DurationKey<std::chrono::milliseconds, std::ratio<1>>;
  // Never destroyed, so that other threads may use a configuration while the process exits.
  static const auto keys = std::to_array<const Key*>({
      new BackendsKey("transports", &Config::transports, BackendKind::kTransport),
      new BackendsKey("channels", &Config::channels, BackendKind::kChannel),
      new PluginsKey("plugins"),
      new TextKey("host_id", &Config::host_id),
      new InterfaceKey("interface"),
      new SecretKey("secret"),
      new TextKey("tls_certificate", &Config::tls_certificate),
      new TextKey("tls_key", &Config::tls_key),
      new TextKey("tls_ca", &Config::tls_ca),
      new LogKey("log"),
      new Microseconds("spin_us", &Config::spin, 0s, 1s),
      // The upper limit keeps deadlines, which count nanoseconds, from overflowing.
      new Seconds("connect_timeout_s", &Config::connect_timeout, 1ms, 1'000'000'000s),
      new Seconds("peer_timeout_s", &Config::peer_timeout, 100ms, 1'000'000'000s),
      new CountKey("max_frame_bytes", &Config::max_frame_bytes, Counts::kBytes, 256 << 10, 1 << 30),
      new CountKey("max_buffers", &Config::max_buffers, Counts::kThings, 1, 1 << 24),
      new CountKey("max_nesting", &Config::max_nesting, Counts::kThings, 1, 1000),
      new CountKey("receive_window", &Config::receive_window, Counts::kBytes, 1, kUnbounded),
      new CountKey("max_queued_messages", &Config::max_queued_messages, Counts::kThings, 1,
                   Config::kMaxQueuedMessages),
      new CountKey("max_queued_bytes", &Config::max_queued_bytes, Counts::kBytes, 1, Config::kMaxQueuedBytes),
      new CountKey("buffer_cache", &Config::buffer_cache, Counts::kBytes, 0, kUnbounded),
      new CountKey("copy_threads", &Config::copy_threads, Counts::kThings, 1, 64),
      new FlagKey("metrics", &Config::metrics),
      new FlagKey("cma_allow_ptrace", &Config::cma_allow_ptrace),
      new CountKey("cuda_ipc_outbox", &Config::cuda_ipc_outbox, Counts::kBytes, 2 << 20, 1 << 30),
  });
  return keys;
}

bool is_retired(std::string_view name) { return lower(trim(name)) == "cuda_ipc_close_idle"; }

const Key& find(std::string_view name) {
  const std::string wanted = lower(trim(name));
  std::vector<std::string_view> valid;
  for (const Key* key : all()) {
    if (key->name() == wanted) return *key;
    valid.push_back(key->name());
  }
  throw InvalidArgument(fmt::format("unknown key {}; valid keys: {}", quote(name), fmt::join(valid, ", ")));
}

std::string Key::variable() const {
  std::string variable(kVariablePrefix);
  for (const char c : name_) variable += c >= 'a' && c <= 'z' ? static_cast<char>(c - 'a' + 'A') : c;
  return variable;
}

void Key::refuse(std::string_view found) const {
  throw InvalidArgument(fmt::format("{} must be {}, not {}", name_, expected(), found));
}

std::string_view trim(std::string_view text) {
  constexpr std::string_view kSpaces = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpaces), text.size()));
  return text.substr(0, text.find_last_not_of(kSpaces) + 1);
}

std::vector<std::string> split_list(std::string_view text) {
  std::vector<std::string> items(1);
  for (std::size_t i = 0; i < text.size(); ++i) {
    if (text[i] == ',') {
      items.emplace_back();
      continue;
    }
    if (text.substr(i, 2) == "\\," || text.substr(i, 2) == "\\\\") ++i;
    items.back() += text[i];
  }
  for (std::string& item : items) item = std::string(trim(item));
  std::erase(items, "");
  return items;
}

std::string as_list_item(std::string_view text) {
  std::string item;
  for (const char c : text) {
    if (c == ',' || c == '\\') item += '\\';
    item += c;
  }
  return item + ',';
}

// Not `std::tolower`: in a Turkish locale that would leave the I of "INFO" alone.
std::string lower(std::string_view text) {
  std::string result;
  for (const char c : text) result += c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
  return result;
}

std::string quote(std::string_view text) {
  return Json(text).dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
}

}  // namespace tensorway::config_keys
