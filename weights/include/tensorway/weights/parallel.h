#pragma once

#include <chrono>
#include <cstddef>
#include <functional>
#include <mutex>

namespace tensorway::weights {

/// Throws if a wait should end: at a deadline, on Ctrl-C, or because its owner is closing. A wait calls it
/// every `kCheckInterval`.
using StopCheck = std::function<void()>;
inline constexpr std::chrono::milliseconds kCheckInterval{20};

/// Runs `check` while it waits.
std::unique_lock<std::timed_mutex> lock_checking(std::timed_mutex& mutex, const StopCheck& check);

/// Calls `body(index)` for each index below `count`, on up to `threads` threads, the caller's among them.
/// After an exception no more calls start, and it is rethrown when all have ended.
void parallel_for(std::size_t count, std::size_t threads, const std::function<void(std::size_t)>& body);

/// The same for calls that may block. Their `stop` throws once `check` or another call has thrown. The caller
/// only runs `check`, which may wait for Python's GIL without holding up any of them.
void parallel_for(std::size_t count, std::size_t threads, const StopCheck& check,
                  const std::function<void(std::size_t index, const StopCheck& stop)>& body);

}  // namespace tensorway::weights
