#include <fmt/format.h>

#include <charconv>

#include "tensorway/network.h"

namespace tensorway {

Url Url::parse(std::string_view text) {
  const std::size_t separator = text.find("://");
  if (separator == std::string_view::npos) return {};
  const std::string_view address = text.substr(separator + 3);
  Url url{.scheme = std::string(text.substr(0, separator)), .address = std::string(address)};

  const std::size_t colon = address.rfind(':');
  if (colon == std::string_view::npos) return url;
  std::string_view host = address.substr(0, colon);
  const bool bracketed = host.starts_with('[') && host.ends_with(']');
  if (bracketed) host = host.substr(1, host.size() - 2);
  // The resolver would stop at a NUL, and find another host.
  if (host.empty() || host.find_first_of(bracketed ? "[]/ " : "[]/ :") != std::string_view::npos ||
      host.find('\0') != std::string_view::npos) {
    return url;
  }
  std::uint16_t port = 0;
  const char* const end = address.data() + address.size();
  if (const auto [stop, problem] = std::from_chars(address.data() + colon + 1, end, port);
      problem == std::errc() && stop == end) {
    url.host = host;
    url.port = port;
  }
  return url;
}

Url Url::of(std::string_view scheme, std::string_view host, int port) {
  return parse(host.find(':') == std::string_view::npos ? fmt::format("{}://{}:{}", scheme, host, port)
                                                        : fmt::format("{}://[{}]:{}", scheme, host, port));
}

}  // namespace tensorway
