#pragma once

#include <ctime>

#include "pipe/borrowed_buffers.h"
#include "tensorway/detail/context_core.h"
#include "tensorway/detail/receive_targets.h"
#include "tensorway/one_sided.h"

// Gets and puts have pipes of their own, and both ends run under the progress lock. No client writes into
// exposed memory: a put is a message that the owner receives, and a get one that it sends.
//
//   kPrepare + token, direction; a buffer of `PieceEntry`s  ->  kDone; a buffer with the device of each
//   kGet + notice                                           ->  kDone; the buffers
//   kPut + notice; the buffers                              ->  kDone, or kLate
//   kForget
//
// Only the client knows whether a get has arrived, so it follows one that has a notice with kDone or kFailed.
//
// A put that has failed must not start to write later, as it would when a frozen owner wakes. No message can
// prevent that, so a put says by when it has to start, on the owner's clock, and the client reports no
// failure before then. Each answer carries a reading of that clock, from which the client computes a lower
// bound for later ones. A put that comes too late is dropped with kLate, and sent again if its time-out
// allows.

namespace tensorway::detail::one_sided {

/// `kFailed` is followed by the error's kind and text.
enum class Op : std::uint64_t { kPrepare = 1, kGet, kPut, kForget, kDone, kFailed, kLate };

/// A reading of the owner's clock, which goes on while its host is suspended.
using OwnerTime = std::chrono::nanoseconds;

inline OwnerTime owner_time() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return std::chrono::seconds(now.tv_sec) + OwnerTime(now.tv_nsec);
}

/// The start of each message's metadata.
struct Header {
  Op op{};
  std::uint64_t request = 0;
  /// The request that prepared the transfer.
  std::uint64_t transfer = 0;
  /// Of an answer, when it was sent. Of a put, by when it must start.
  OwnerTime time{};
  /// Of a put, when its time-out passes.
  OwnerTime deadline = OwnerTime::max();
};

struct PieceEntry {
  std::uint64_t buffer = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  /// Where the client has its end of the piece.
  Device device;
  std::array<std::uint8_t, 6> reserved{};
};

template <typename Item>
Buffer buffer_of(std::vector<Item> items) {
  const auto owner = std::make_shared<std::vector<Item>>(std::move(items));
  return {owner->data(), owner->size() * sizeof(Item), owner};
}

template <typename Item>
std::span<const Item> items_of(const Buffer& buffer) {
  return {static_cast<const Item*>(buffer.data), buffer.size / sizeof(Item)};
}

/// Under the lock. Calls `then` under the lock, perhaps at once, when `future` is done, and drops it outside.
inline void when_done(Engine& engine, const Future<void>& future, Task then) {
  if (future.done()) {
    then();
    return engine.defer([then = std::move(then)] {});
  }
  engine.defer([&engine, future, then = std::move(then)]() mutable {
    FutureAccess::on_unlock(future, [&engine, then = std::move(then)](const Future<void>& /*done*/) {
      const Engine::Lock lock(engine);
      then();
    });
  });
}

}  // namespace tensorway::detail::one_sided
