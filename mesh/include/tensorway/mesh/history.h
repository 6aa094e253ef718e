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
  /// The rank is lost. What the others report of the same command is only the echo of that.
  bool lost = false;
};

using FaultPtr = std::shared_ptr<const Fault>;

/// Which commands depend on which, for as long as any of them may still fail. Not for two threads at once.
///
/// It keeps no list: an entry lives while a tensor, an unanswered batch or an unsettled entry before it
/// refers to it, and a settled one refers to no other. So memory follows the work that is under way.
class History {
 public:
  struct Entry {
    std::uint64_t command = 0;
    std::uint32_t call_site = 0;
    /// The earliest of its own and of those that it depends on. Final once it is settled.
    FaultPtr fault{};
    /// Its own completion, and each entry that it depends on and that is not settled.
    std::size_t missing = 1;
    detail::Vector<std::shared_ptr<Entry>> dependents{};
    /// `complete` reports when it settles.
    bool watched = false;
    /// Its ranks report whether their inputs were sound, and none has said otherwise. So the loss of another
    /// rank in an earlier command does not fail it.
    bool inputs_valid = false;

    [[nodiscard]] bool settled() const { return missing == 0; }
  };
  using EntryPtr = std::shared_ptr<Entry>;

  /// Commands are numbered from 1.
  EntryPtr add(std::uint32_t call_site);
  /// Before `entry` completes. Null stands for nothing.
  static void depend(const EntryPtr& entry, const EntryPtr& on);
  static void fail(Entry& entry, std::uint32_t rank, std::string text, bool lost);
  /// Every rank has run it, or is lost. Adds the watched entries that this settles to `settled`.
  void complete(const EntryPtr& entry, std::vector<EntryPtr>& settled);

  [[nodiscard]] std::size_t unsettled() const { return unsettled_; }

 private:
  std::uint64_t last_command_ = 0;
  std::size_t unsettled_ = 0;
};

}  // namespace tensorway::mesh
