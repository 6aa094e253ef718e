#pragma once

#include <ostream>
#include <string>
#include <vector>

#include "tensorway/tensorway.h"

namespace tensorway::test {

#if defined(__SANITIZE_THREAD__)
inline constexpr bool kThreadSanitizer = true;
#elif defined(__has_feature)
inline constexpr bool kThreadSanitizer = __has_feature(thread_sanitizer);
#else
inline constexpr bool kThreadSanitizer = false;
#endif

/// Entries of the form "key=value", which a peer process can be given too.
using Settings = std::vector<std::string>;

/// The defaults with `settings` on top, whatever the environment says.
Config make_config(const Settings& settings = {});

/// One transport with one channel.
struct Backends {
  std::string transport;
  std::string channel;

  [[nodiscard]] Settings settings() const;
  /// Why this machine cannot use them. Empty if it can.
  [[nodiscard]] std::string obstacle() const;

  friend std::ostream& operator<<(std::ostream& out, const Backends& backends) {
    return out << backends.transport << '_' << backends.channel;
  }
};

/// Every built-in pair that can link two processes.
std::vector<Backends> backends_between_processes();

}  // namespace tensorway::test
