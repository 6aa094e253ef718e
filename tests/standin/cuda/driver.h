#pragma once

#include <cuda.h>

#include <array>
#include <condition_variable>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <type_traits>
#include <vector>

#include "common.h"
#include "standin/standin.h"

/// One mutex owns everything here. Copies, host functions and waits run without it.
namespace standin {

using Lock = std::unique_lock<std::mutex>;
struct Context;

struct Work {
  enum class Kind { kCopy, kKernel, kMarker, kWait };

  Kind kind;
  std::function<void(Lock&)> run;
  Clock::time_point queued = Clock::now();
  /// Its place in the hardware queue.
  std::uint64_t ticket = 0;
};

/// Starts the work of several streams in the order of its arrival. So work that has to wait, for its own
/// stream or for an event, holds up all that came later.
struct HardwareQueue {
  std::uint64_t tickets = 0, started = 0;
};

struct Stream {
  Stream(Context& owner, bool is_blocking, std::uint64_t number)
      : context(owner), blocking(is_blocking), dice(number) {}

  [[nodiscard]] bool idle() const { return finished == enqueued; }

  Context& context;
  /// Takes turns with the legacy default stream.
  const bool blocking;
  Dice dice;
  std::deque<Work> queue;
  /// Assigned at its first work.
  HardwareQueue* hardware = nullptr;
  std::uint64_t enqueued = 0, finished = 0;
};

/// The first `count` pieces of work of a stream.
struct Point {
  [[nodiscard]] bool reached() const { return stream == nullptr || stream->finished >= count; }

  std::shared_ptr<Stream> stream;
  std::uint64_t count = 0;
};

/// A visible device, and its primary context.
struct Context {
  int ordinal = 0, physical = 0;
  int references = 0;
  CUresult error = CUDA_SUCCESS;
  std::shared_ptr<Stream> legacy;
  /// Destroyed ones too, while they have work.
  std::vector<std::shared_ptr<Stream>> streams;
  std::vector<const Context*> peers;
  std::array<HardwareQueue, 32> queues{};
  std::size_t streams_in_use = 0;
};

struct Driver {
  std::mutex mutex;
  /// Work has finished, or a device has failed.
  std::condition_variable progress;
  int physical_devices = 0;
  std::size_t device_memory = 0;
  /// Fixed by cuInit.
  std::vector<Context> contexts;
  /// Handles and buffer ids come from here, so a stale one is never valid again.
  std::uint64_t next_id = 16;
  StandinCounters counters{};
  /// A free or a close is waiting for its device, and keeps all other calls out.
  bool exclusive = false;
};

/// Never destroyed, since other libraries' destructors call the driver.
Driver& driver();
/// Set while a thread runs a host function or a kernel.
extern thread_local bool on_stream;

/// Ends the call under way with `code`.
struct Failure {
  CUresult code;
};

inline void require(bool condition, CUresult code = CUDA_ERROR_INVALID_VALUE) {
  if (!condition) throw Failure{code};
}

/// False before cuInit, and in a child forked after it.
bool usable(const char* caller);

/// The frame of every entry point. `body` gets the lock, and may give a result.
template <typename Body>
CUresult api(Body body, const char* caller = __builtin_FUNCTION()) {
  if (!usable(caller)) return CUDA_ERROR_NOT_INITIALIZED;
  try {
    Lock lock(driver().mutex);
    driver().progress.wait(lock, [] { return !driver().exclusive; });
    if constexpr (std::is_void_v<decltype(body(lock))>) {
      body(lock);
      return CUDA_SUCCESS;
    } else {
      return body(lock);
    }
  } catch (const Failure& failure) {
    return failure.code;
  }
}

// contexts.cc
Context& healthy(Context& context);
Context& current_context();
/// For calls that a capture in another thread forbids.
void require_no_capture();
bool can_access(int physical_device, int physical_peer);
/// Tells this process from every other, even across process id namespaces.
std::uint64_t process_identity();

// scheduler.cc
std::shared_ptr<Stream> new_stream(Context& context, bool blocking);
Point enqueue(const std::shared_ptr<Stream>& stream, Work work);
void enqueue_wait(const std::shared_ptr<Stream>& stream, const Point& point);
/// What an observer of `stream` must wait for, which for the legacy stream includes the blocking ones.
std::vector<Point> ends_of(const std::shared_ptr<Stream>& stream);
void await(Lock& lock, Context& context, const std::vector<Point>& points);
void await_device(Lock& lock, Context& context);

// streams.cc
std::shared_ptr<Stream> stream_of(CUstream handle);
void drop_streams_and_events(const Context& context);

// memory.cc
void drop_memory(Lock& lock, const Context& context);

}  // namespace standin
