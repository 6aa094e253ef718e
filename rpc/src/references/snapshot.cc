#include "references/snapshot.h"

#include <set>

#include "tensorway/backend/wire.h"

namespace tensorway::rpc::detail {
namespace {

using Node = HeapGraph::Node;

const Snapshot::Entry* entry_at(const Snapshots& snapshots, WorkerId worker, const ReferenceId& id) {
  const auto snapshot = snapshots.find(worker);
  if (snapshot == snapshots.end()) return nullptr;
  const auto entry = snapshot->second.entries.find(id);
  return entry == snapshot->second.entries.end() ? nullptr : &entry->second;
}

/// The references that are held from outside any value, or whose holders the snapshots may not all show.
std::vector<ReferenceId> roots_of(const Snapshots& first, const Snapshots& later, bool& changing) {
  std::vector<ReferenceId> roots;
  const auto keep_alive = [&](const ReferenceId& id) {
    roots.push_back(id);
    changing = true;
  };
  for (const auto& [worker, snapshot] : first) {
    changing |= snapshot.changing;
    for (const auto& [id, entry] : snapshot.entries) {
      if (entry.rooted) roots.push_back(id);
      const Snapshot::Entry* again = entry_at(later, worker, id);
      if (again == nullptr || again->version != entry.version) keep_alive(id);
      for (const WorkerId user : entry.users) {
        if (entry_at(first, user, id) == nullptr) keep_alive(id);
      }
    }
  }
  for (const auto& [worker, snapshot] : later) {
    for (const auto& [id, entry] : snapshot.entries) {
      if (entry_at(first, worker, id) == nullptr) keep_alive(id);
    }
  }
  return roots;
}

template <typename Key, typename Item>
void write_pairs(WireWriter& out, const std::multimap<Key, Item>& pairs) {
  out.put<std::uint64_t>(pairs.size());
  for (const auto& [key, item] : pairs) out.put(key).put(item);
}

template <typename Key, typename Item>
void read_pairs(WireReader& in, std::multimap<Key, Item>& pairs) {
  for (auto left = in.get<std::uint64_t>(); left > 0; --left) {
    const auto key = in.get<Key>();
    pairs.emplace_hint(pairs.end(), key, in.get<Item>());
  }
}

}  // namespace

std::string Snapshot::write() const {
  WireWriter out;
  out.put<std::uint8_t>(changing ? 1 : 0).put<std::uint64_t>(entries.size());
  for (const auto& [id, entry] : entries) {
    out.put(id).put(entry.version).put<std::uint8_t>(entry.rooted ? 1 : 0).put(entry.node);
    out.put<std::uint64_t>(entry.users.size()).append(std::as_bytes(std::span(entry.users)));
  }
  write_pairs(out, edges);
  write_pairs(out, references);
  return std::string(chars_of(out.bytes()));
}

Snapshot Snapshot::read(std::string_view bytes) {
  WireReader in(std::as_bytes(std::span(bytes)));
  Snapshot snapshot;
  snapshot.changing = in.get<std::uint8_t>() != 0;
  for (auto left = in.get<std::uint64_t>(); left > 0; --left) {
    Entry& entry = snapshot.entries[in.get<ReferenceId>()];
    entry = {in.get<std::uint64_t>(), in.get<std::uint8_t>() != 0, in.get<Node>()};
    for (auto users = in.get<std::uint64_t>(); users > 0; --users) entry.users.push_back(in.get<WorkerId>());
  }
  read_pairs(in, snapshot.edges);
  read_pairs(in, snapshot.references);
  return snapshot;
}

Garbage find_garbage(const Snapshots& first, const Snapshots& later) {
  using NodeAt = std::pair<WorkerId, Node>;
  std::map<ReferenceId, NodeAt> unreached;
  for (const auto& [worker, snapshot] : first) {
    for (const auto& [id, entry] : snapshot.entries) {
      if (entry.node != Snapshot::kNoNode) unreached.emplace(id, NodeAt{worker, entry.node});
    }
  }

  Garbage garbage;
  std::set<NodeAt> seen;
  std::vector<NodeAt> open;
  const auto visit = [&](NodeAt place) {
    if (seen.insert(place).second) open.push_back(place);
  };
  const auto reach = [&](const ReferenceId& id) {
    if (const auto value = unreached.extract(id)) visit(value.mapped());
  };
  for (const ReferenceId& id : roots_of(first, later, garbage.changing)) reach(id);
  while (!open.empty()) {
    const NodeAt place = open.back();
    open.pop_back();
    const Snapshot& snapshot = first.at(place.first);
    for (auto [edge, end] = snapshot.edges.equal_range(place.second); edge != end; ++edge)
      visit({place.first, edge->second});
    for (auto [held, end] = snapshot.references.equal_range(place.second); held != end; ++held)
      reach(held->second);
  }
  for (const auto& [id, place] : unreached) garbage.values[place.first].push_back(id);
  return garbage;
}

}  // namespace tensorway::rpc::detail
