#include "config_keys.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <nlohmann/json.hpp>
#include <optional>

#include "tensorway/error.h"

namespace tensorway::config_keys {
namespace {

using Names = std::vector<std::string>;

/// Indexed by `LogLevel`.
constexpr std::array<std::string_view, 5> kLevels{"debug", "info", "warning", "error", "off"};
constexpr std::array<std::string_view, 4> kTrue{"true", "yes", "on", "1"};
constexpr std::array<std::string_view, 4> kFalse{"false", "no", "off", "0"};
constexpr std::array<std::string_view, 9> kUnits{"b", "kb", "mb", "gb", "tb", "kib", "mib", "gib", "tib"};
constexpr std::array<double, 9> kUnitBytes{1, 1e3, 1e6, 1e9, 1e12, 0x1p10, 0x1p20, 0x1p30, 0x1p40};

std::optional<std::size_t> index_in(std::span<const std::string_view> words, std::string_view text) {
  const auto found = std::ranges::find(words, lower(trim(text)));
  return found == words.end() ? std::nullopt : std::optional<std::size_t>(found - words.begin());
}

/// The number that `text` starts with, or NaN, and the rest. A `long double` holds every `size_t` exactly.
std::pair<long double, std::string> split_number(std::string_view text) {
  // A copy, because libstdc++ 12 reads on to a terminator, whatever end it is given.
  const std::string copy(trim(text));
  long double number = NAN;
  const char* rest = std::from_chars(copy.data(), copy.data() + copy.size(), number).ptr;
  return {number, copy.substr(rest - copy.data())};
}

Names without_repeats(std::string_view key, Names items) {
  for (const std::string& item : items) {
    if (std::ranges::count(items, item) > 1)
      throw InvalidArgument(fmt::format("{} lists {} twice", key, quote(item)));
  }
  return items;
}

/// `read` turns text into an optional value of the field, and `show` turns the field into a JSON value.
template <typename T, typename Show = std::identity>
Key make_key(std::string_view name, T Config::*field, Type type, std::string expected, auto read,
             Show show = {}) {
  const auto parse = [=](Config& config, std::string_view text) {
    const std::optional<T> value = read(text);
    if (value) config.*field = *value;
    return value.has_value();
  };
  return {name, type, std::move(expected), parse,
          [=](const Config& config) { return Json(show(config.*field)); }};
}

Key names_key(std::string_view name, Names Config::*field) {
  const auto read = [name](std::string_view text) {
    const Names names = without_repeats(name, split_list(lower(text)));
    return names.empty() ? std::nullopt : std::optional(names);
  };
  return make_key(name, field, Type::kNames, "a list of one or more names, best first", read);
}

Key paths_key(std::string_view name, Names Config::*field) {
  const auto read = [name](std::string_view text) -> std::optional<Names> {
    if (text.find('\0') != std::string_view::npos) return std::nullopt;
    Names paths = split_list(text);
    // The program may change its directory before it makes a context.
    std::error_code no_directory;
    for (std::string& path : paths) path = std::filesystem::current_path(no_directory) / path;
    return without_repeats(name, std::move(paths));
  };
  return make_key(name, field, Type::kPaths, "a list of paths of shared libraries", read);
}

Key text_key(std::string_view name, std::string Config::*field) {
  return make_key(name, field, Type::kText, "a string",
                  [](std::string_view text) { return std::string(trim(text)); });
}

Key secret_key(std::string_view name, std::string Config::*field) {
  return make_key(
      name, field, Type::kText, "a string", [](std::string_view text) { return std::string(text); },
      [](const std::string& secret) { return secret.empty() ? "" : "(withheld)"; });
}

Key level_key(std::string_view name, LogLevel Config::*field) {
  const auto read = [](std::string_view text) {
    const auto index = index_in(kLevels, lower(trim(text)) == "warn" ? "warning" : text);
    return index ? std::optional(static_cast<LogLevel>(*index)) : std::nullopt;
  };
  const auto show = [](LogLevel level) {
    const auto index = static_cast<std::size_t>(level);
    return index < kLevels.size() ? Json(kLevels[index]) : Json(index);
  };
  return make_key(name, field, Type::kText, fmt::format("one of {}", fmt::join(kLevels, ", ")), read, show);
}

Key flag_key(std::string_view name, bool Config::*field) {
  return make_key(name, field, Type::kFlag, "true or false", [](std::string_view text) {
    const bool on = index_in(kTrue, text).has_value();
    return on || index_in(kFalse, text) ? std::optional(on) : std::nullopt;
  });
}

/// Users write the field, and `min` and `max` are given, as a number of `Unit`s of a second.
template <typename Unit, typename Stored>
Key duration_key(std::string_view name, Stored Config::*field, double min, double max) {
  using InUnits = std::chrono::duration<double, Unit>;
  const auto read = [=](std::string_view text) -> std::optional<Stored> {
    const auto [number, rest] = split_number(text);
    const auto count = static_cast<double>(number);
    if (!rest.empty() || std::isnan(count) || count < min || count > max) return std::nullopt;
    return std::chrono::round<Stored>(InUnits(count));
  };
  const auto show = [=](InUnits value) {
    const bool whole = value.count() == std::floor(value.count()) && std::abs(value.count()) <= max;
    return whole ? Json(static_cast<std::int64_t>(value.count())) : Json(value.count());
  };
  return make_key(name, field, Type::kNumber, fmt::format("a number from {} to {}", min, max), read, show);
}

/// With `bytes`, the number may be followed by one of `kUnits`.
Key count_key(std::string_view name, std::size_t Config::*field, std::size_t min, std::size_t max,
              bool bytes = false) {
  const auto read = [=](std::string_view text) -> std::optional<std::size_t> {
    auto [number, rest] = split_number(text);
    const auto unit = bytes ? index_in(kUnits, rest) : std::nullopt;
    if (unit) number = std::round(number * kUnitBytes[*unit]);
    const bool valid =
        (unit || rest.empty()) && number >= min && number <= max && number == std::floor(number);
    return valid ? std::optional(static_cast<std::size_t>(number)) : std::nullopt;
  };
  const std::string range =
      max == SIZE_MAX ? fmt::format("of at least {}", min) : fmt::format("from {} to {}", min, max);
  const std::string expected =
      bytes ? "a size " + range + " (in bytes, or with a unit as in 64MiB)" : "a whole number " + range;
  return make_key(name, field, Type::kNumber, expected, read);
}

Key size_key(std::string_view name, std::size_t Config::*field, std::size_t min, std::size_t max = SIZE_MAX) {
  return count_key(name, field, min, max, /*bytes=*/true);
}

}  // namespace

std::span<const Key> all() {
  // Never destroyed, so that other threads may use a configuration while the process exits.
  static const auto& keys = *new std::vector<Key>{
      names_key("transports", &Config::transports),
      names_key("channels", &Config::channels),
      paths_key("plugins", &Config::plugins),
      text_key("host_id", &Config::host_id),
      text_key("interface", &Config::interface),
      secret_key("secret", &Config::secret),
      text_key("tls_certificate", &Config::tls_certificate),
      text_key("tls_key", &Config::tls_key),
      text_key("tls_ca", &Config::tls_ca),
      level_key("log", &Config::log),
      duration_key<std::micro>("spin_us", &Config::spin, 0, 1e6),
      // The upper limit keeps deadlines, which count nanoseconds, from overflowing.
      duration_key<std::ratio<1>>("connect_timeout_s", &Config::connect_timeout, 0.001, 1e9),
      duration_key<std::ratio<1>>("peer_timeout_s", &Config::peer_timeout, 0.1, 1e9),
      size_key("max_frame_bytes", &Config::max_frame_bytes, 256 << 10, 1 << 30),
      count_key("max_buffers", &Config::max_buffers, 1, 1 << 24),
      count_key("max_nesting", &Config::max_nesting, 1, 1000),
      size_key("receive_window", &Config::receive_window, 1),
      count_key("max_queued_messages", &Config::max_queued_messages, 1, Config::kMaxQueuedMessages),
      size_key("max_queued_bytes", &Config::max_queued_bytes, 1, Config::kMaxQueuedBytes),
      size_key("buffer_cache", &Config::buffer_cache, 0),
      count_key("copy_threads", &Config::copy_threads, 1, 64),
      count_key("stripes", &Config::stripes, 0, 64),
      count_key("io_threads", &Config::io_threads, 0, 64),
      flag_key("metrics", &Config::metrics),
      flag_key("cma_allow_ptrace", &Config::cma_allow_ptrace),
      size_key("cuda_ipc_outbox", &Config::cuda_ipc_outbox, 2 << 20, 1 << 30),
  };
  return keys;
}

const Key& find(std::string_view name) {
  Names valid;
  for (const Key& key : all()) {
    if (key.name == lower(trim(name))) return key;
    valid.emplace_back(key.name);
  }
  throw InvalidArgument(fmt::format("unknown key {}; valid keys: {}", quote(name), fmt::join(valid, ", ")));
}

void Key::set(Config& config, std::string_view text) const {
  if (!parse(config, text)) refuse(type == Type::kNames ? "empty" : quote(text));
}

void Key::refuse(std::string_view found) const {
  throw InvalidArgument(fmt::format("{} must be {}, not {}", name, expected, found));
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
