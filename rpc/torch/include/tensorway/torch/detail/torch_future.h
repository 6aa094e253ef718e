#pragma once

#include <ATen/core/ivalue.h>

namespace tensorway::rpc::detail {

/// Completes a pending future that tracks no devices, but only if it has no callbacks. So it runs none of the
/// user's code, and the caller need not save and restore the thread's state. Returns whether it did.
bool complete_if_no_callbacks(c10::ivalue::Future& future, c10::IValue value);

}  // namespace tensorway::rpc::detail
