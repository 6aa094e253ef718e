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
    /// Something other than a value holds it.
    bool rooted = true;
    /// Of an owned value: its node in the graph, or `kNoNode`, and who uses it.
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
  /// Some were spared only because they were on the move, so another look may find more.
  bool changing = false;
};

/// The values that nothing can reach but other such values. Each of `later` was begun after all of `first`
/// had ended, and needs no graph: what is untouched in between was as `first` says at one moment, everywhere.
Garbage find_garbage(const Snapshots& first, const Snapshots& later);

}  // namespace tensorway::rpc::detail
