#pragma once

#include <map>
#include <optional>
#include <random>
#include <string>

#include "tensorway/weights/array.h"

namespace tensorway::weights {

/// Chooses a source for each of the subscribers that have the same selection from one rank. It does no I/O,
/// and its owner does the locking.
///
/// Each host sends a version to one other host at a time, and passes on each chunk as it arrives. So
/// subscribers that come together form a chain, in which every link carries the data once. Those on
/// one host form a chain of their own, so that no process has to send to all the others.
class RelayTree {
 public:
  using Id = std::uint64_t;
  /// Whom a subscriber can serve. One that listens on loopback serves only others that do, since a trainer
  /// that listens on a wildcard may also have subscribers elsewhere. The values travel on the wire.
  enum class Reach : std::uint8_t { kNobody, kLoopback, kAnyHost };

  explicit RelayTree(std::uint64_t seed) : random_(seed) {}

  void add(Id id, const std::string& host, Reach reach);
  void remove(Id id) { members_.erase(id); }

  /// The subscriber from which `id` is to fetch `version`, or none for the publisher. `base` is the version
  /// from which it can take deltas, or 0. Asking again before `finish` says that the last source has failed:
  /// that one is not offered again for this version.
  std::optional<Id> assign(Id id, Version version, Version base);

  /// `id` has all of the version that it was fetching.
  void finish(Id id);

 private:
  /// After so many failed relays, a subscriber is sent to the publisher.
  static constexpr int kMaxFailures = 3;

  struct Member {
    /// An index into `hosts_`.
    std::size_t host = 0;
    Reach reach = Reach::kNobody;
    Version version = 0;
    Version base = 0;
    bool fetching = false;
    /// A subscriber that fetched from it has given it up.
    bool failed = false;
    int failures = 0;
    /// When it began to fetch. It only ever waits for earlier members, so there are no cycles.
    std::uint64_t order = 0;
    /// The number of hops from one that has everything.
    std::size_t depth = 0;
    std::optional<Id> source{};
    std::size_t source_host = 0;
  };

  [[nodiscard]] std::optional<Id> choose(const Member& asker);

  std::map<Id, Member> members_;
  std::map<std::string, std::size_t> hosts_;
  std::uint64_t last_order_ = 0;
  std::minstd_rand random_;
};

}  // namespace tensorway::weights
