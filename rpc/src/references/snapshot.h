#pragma once

#include <map>
#include <string>
#include <vector>

#include "tensorway/rpc/reference.h"

namespace tensorway::rpc::detail {

/// One worker's references at one moment.
struct Snapshot {
  struct Entry {
    std::uint64_t version = 0;
    /// Something other than an owned value holds the reference.
    bool rooted = true;
    /// On the owner: the value's node in the heap graph, or `kNoNode`, and the workers that use it.
    HeapGraph::Node node = kNoNode;
    std::vector<WorkerId> users{};
  };

  static constexpr HeapGraph::Node kNoNode = 0xffff'ffff;

  [[nodiscard]] std::string write() const;
  /// Throws `InvalidMessage`.
  static Snapshot read(std::string_view bytes);

  /// References are changing hands, or values are being freed.
  bool changing = false;
  std::map<ReferenceId, Entry> entries;
  std::multimap<HeapGraph::Node, HeapGraph::Node> edges;
  std::multimap<HeapGraph::Node, ReferenceId> references;
};

using Snapshots = std::map<WorkerId, Snapshot>;

struct Garbage {
  /// By owner.
  std::map<WorkerId, std::vector<ReferenceId>> values;
  /// Some values were kept only because their references were being passed on, so another pass may find more.
  bool changing = false;
};

/// The values that only other such values can reach. Every snapshot in `later` was begun after all in `first`
/// had ended, and needs no graph. A record with the same version in both was as `first` says at one common
/// moment.
Garbage find_garbage(const Snapshots& first, const Snapshots& later);

}  // namespace tensorway::rpc::detail
