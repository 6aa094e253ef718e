#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "tensorway/detail/pool.h"

namespace tensorway::mesh {

/// How a command failed on one rank.
struct Fault {
  std::uint64_t command = 0;
  std::uint32_t rank = 0;
  /// Where the controller's program issued the command.
  std::uint32_t call_site = 0;
  std::string text;
  /// The rank is lost. This outranks what other ranks report for the same command, which it has caused.
  bool lost = false;
};

using FaultPtr = std::shared_ptr<const Fault>;

/// Which commands depend on which, for as long as any of them may still fail. Not thread-safe.
///
/// A command is complete when all its ranks have answered, and settled when all that it depends on is too.
/// There is no list of entries: one lives while a tensor, an unanswered batch or an unsettled entry before it
/// refers to it, and a settled one refers to no other. So memory follows the work that is under way.
class History {
 public:
  struct Entry {
    std::uint64_t command = 0;
    std::uint32_t call_site = 0;
    /// The earliest fault of this command and its dependencies. Final once the entry has settled.
    FaultPtr fault{};
    /// One until the command is complete, plus one for each dependency that has not settled.
    std::size_t pending = 1;
    detail::Vector<std::shared_ptr<Entry>> dependents{};
    /// Whether `complete` is to report this entry when it settles.
    bool watched = false;
    /// Set for a `kSend` until one of its ranks reports a poisoned input. While it is set, the loss of
    /// another rank in an earlier command does not fail this one, so survivors can still hand on their
    /// shards.
    bool inputs_valid = false;

    [[nodiscard]] bool settled() const { return pending == 0; }
  };
  using EntryPtr = std::shared_ptr<Entry>;

  /// Commands are numbered from 1.
  EntryPtr add(std::uint32_t call_site);
  /// Call it before `entry` completes. Does nothing if `on` is null.
  static void depend(const EntryPtr& entry, const EntryPtr& on);
  static void fail(Entry& entry, std::uint32_t rank, std::string text, bool lost);
  /// Call it when every rank has run the command or is lost. Adds the watched entries that settle to
  /// `settled`.
  void complete(const EntryPtr& entry, std::vector<EntryPtr>& settled);

  [[nodiscard]] std::size_t unsettled() const { return unsettled_; }

 private:
  std::uint64_t last_command_ = 0;
  std::size_t unsettled_ = 0;
};

}  // namespace tensorway::mesh
