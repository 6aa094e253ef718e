#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace tensorway::tools {

/// Texts of peers and plugins need not be UTF-8.
inline std::string dump_leniently(const nlohmann::json& value, int indent = -1) {
  return value.dump(indent, ' ', /*ensure_ascii=*/false, nlohmann::json::error_handler_t::replace);
}

/// Short enough that a few of them fit into one message, however they are escaped.
inline std::string clipped(const std::string& text) {
  constexpr std::size_t kLongest = 2000;
  return text.size() <= kLongest ? text : text.substr(0, kLongest) + "...";
}

}  // namespace tensorway::tools
