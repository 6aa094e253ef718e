#pragma once

#include <functional>

#include "tensorway/backend/channel.h"
#include "tensorway/device.h"

namespace tensorway {

// How a backend gets work done that must not run under the progress lock, such as any call to a device.
//
// Call these under the lock. `done` is called later, once, under the lock, with what the work threw; that
// holds even if the context closes meanwhile. Both callables are destroyed outside the lock.

/// For work of a few microseconds, or a copy of up to a megabyte. Whichever thread polls runs it.
void run_step(Engine& engine, Task work, Completion done);

/// For work that may block, such as loading a library. One of the context's threads runs it.
void run_blocking(Engine& engine, Task work, Completion done);

/// Without the lock. Enqueues the copies, in no order, on one of the device's copy streams, and gives a test
/// for `Engine::watch`. The test throws what went wrong only once no copy is left under way. `source` is
/// where the sources are, if that is another device of this process.
std::function<bool()> start_copies(DeviceDriver& driver, Device device, std::span<const DeviceCopy> copies,
                                   Device source = {});

/// A test for `Engine::watch` that first calls `start`, and then is the test which that gave.
template <typename Start>
std::function<bool()> start_then_watch(Start start) {
  return [start = std::move(start), test = std::function<bool()>()]() mutable {
    if (!test) test = start();
    return test();
  };
}

}  // namespace tensorway
