#pragma once

#include <cstdint>
#include <string_view>

#include "tensorway/rpc/reference.h"

namespace tensorway::rpc::detail {

/// What the callee's agent must know of a call before its handler runs. It only borrows its texts.
struct CallDetails {
  /// The values travel on the wire.
  enum class Role : std::uint8_t { kFunction, kMethod, kConstructor };
  /// A longer `function` is cut, and a longer `actor_name` refused.
  static constexpr std::size_t kMaxTextBytes = 255;

  /// For the status and for error messages.
  std::string_view function{};
  Role role = Role::kFunction;
  /// The actor that a method runs on, or that a constructor makes. The request carries a reference to it.
  ReferenceId actor{};
  /// For a constructor: the name under which the callee keeps the actor, if any.
  std::string_view actor_name{};
  /// Whether any number of items come before the response: see `ItemStream`.
  bool streams = false;
};

}  // namespace tensorway::rpc::detail
