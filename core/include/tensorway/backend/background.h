#pragma once

#include <functional>

#include "tensorway/buffer.h"
#include "tensorway/future.h"

namespace tensorway {

// Freeing or unmapping device memory waits for all work on the device, which may never end. So no context's
// thread does it. Any thread may call these; only the first is for use under the progress lock.

/// Has the process's thread for `device` call `job`, and again from time to time until it returns true or
/// throws. Then that thread destroys it. The thread starts with its first job, and sleeps while it has none.
/// A job that never waits for a device belongs to the CPU's.
void run_in_background(Device device, std::function<bool()> job);

/// Returns whether all jobs have ended within `limit`.
bool await_background(Clock::duration limit);

}  // namespace tensorway
