#pragma once

#include "interpreter.h"
#include "tensorway/context.h"

// How a worker's `Context` gets from `_native` to `_core`, whose pybind11 may not see the other's classes.

namespace tensorway::python {

inline constexpr const char* kContextCapsule = "tensorway.Context";

inline py::capsule context_to_capsule(Context context) {
  return {new Context(std::move(context)), kContextCapsule,
          [](void* held) { delete static_cast<Context*>(held); }};
}

/// Moves the context out of the capsule.
inline Context context_from_capsule(const py::capsule& capsule) {
  auto* const context = static_cast<Context*>(PyCapsule_GetPointer(capsule.ptr(), kContextCapsule));
  if (context == nullptr) throw py::error_already_set();
  return std::move(*context);
}

}  // namespace tensorway::python
