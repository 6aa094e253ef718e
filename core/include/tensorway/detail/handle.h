#pragma once

#include <memory>

#include "tensorway/error.h"

namespace tensorway::detail {

/// What a public handle refers to.
template <typename T>
T& alive(const std::shared_ptr<T>& core) {
  if (!core) throw InvalidArgument("this object was moved from, or used up");
  return *core;
}

}  // namespace tensorway::detail
