#pragma once

#include <ctime>

#include "tensorway/backend/process.h"
#include "tensorway/detail/context_core.h"
#include "tensorway/detail/landing.h"
#include "tensorway/one_sided.h"

// Gets and puts have pipes of their own, and both ends run under the progress lock. No peer writes into
// exposed memory: a put is a message that the owner receives, and a get one that it sends.
//
//   kPrepare + token, direction; a buffer of `Stretch`es   ->  kDone; a buffer with the device of each
//   kGet + notice                                          ->  kDone; the buffers
//   kPut + notice; the buffers                             ->  kDone, or kLate
//   kForget
//
// Only the peer knows whether a get has landed, so it follows one that has a notice with kDone or kFailed.
//
// A put that has failed must not start to land later, as it would when a frozen owner wakes. No message can
// prevent that, so a put says by when it has to start, on the owner's clock, and its sender reports no
// failure before then. Each answer shows that clock, from which the peer knows the least that it can show
// later. A put that comes too late is dropped with kLate, and sent again if its time-out allows.

namespace tensorway::detail::one_sided {

enum class Verb : std::uint32_t {
  kPrepare = 1,
  kGet,
  kPut,
  kForget,
  kDone,
  /// Followed by the error's kind and text.
  kFailed,
  kLate,
};

/// A reading of the owner's clock, which goes on while its host is suspended.
using OwnerTime = std::chrono::nanoseconds;

inline OwnerTime owner_time() {
  timespec now{};
  clock_gettime(CLOCK_BOOTTIME, &now);
  return std::chrono::seconds(now.tv_sec) + OwnerTime(now.tv_nsec);
}

/// Each message's metadata starts with it.
struct Note {
  Verb verb{};
  std::uint32_t reserved = 0;
  std::uint64_t request = 0;
  /// The request that prepared it.
  std::uint64_t transfer = 0;
  /// Of an answer, when it was sent. Of a put, by when it must start.
  OwnerTime time{};
  /// Of a put, when its time-out passes.
  OwnerTime deadline = OwnerTime::max();
};

struct Stretch {
  std::uint64_t buffer = 0;
  std::uint64_t offset = 0;
  std::uint64_t size = 0;
  /// The peer's.
  Device device;
  std::array<std::uint8_t, 6> reserved{};
};

template <typename Item>
Buffer buffer_of(std::vector<Item> items) {
  const auto owner = std::make_shared<std::vector<Item>>(std::move(items));
  return {owner->data(), owner->size() * sizeof(Item), owner};
}

/// Receives a message whose one buffer holds up to `most` items. Throws `InvalidMessage`.
template <typename Item, typename Done>
void land_items(Engine& engine, const std::shared_ptr<PipeEnd>& pipe, std::shared_ptr<Incoming> incoming,
                std::size_t most, Done done) {
  const std::size_t count = incoming->buffers.empty() ? 0 : incoming->buffers[0].size / sizeof(Item);
  const auto landing =
      std::make_shared<Landing>(Landing{{buffer_of(std::vector<Item>(std::min(count, most)))}});
  if (misfit(incoming->buffers, landing->targets))
    throw InvalidMessage("a transfer's list of pieces is malformed");
  const std::span items(static_cast<const Item*>(landing->targets[0].data), count);
  land(engine, pipe, std::move(incoming), landing,
       [items, done = std::move(done)](const Failure& failure) { done(items, failure); });
}

}  // namespace tensorway::detail::one_sided
