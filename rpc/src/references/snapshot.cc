#include "references/snapshot.h"

#include <set>

#include "tensorway/backend/wire.h"

namespace tensorway::rpc::detail {
namespace {

using Node = HeapGraph::Node;

const Survey::Entry* entry_at(const Surveys& surveys, WorkerId worker, const ReferenceId& id) {
  const auto survey = surveys.find(worker);
  if (survey == surveys.end()) return nullptr;
  const auto entry = survey->second.entries.find(id);
  return entry == survey->second.entries.end() ? nullptr : &entry->second;
}

/// Those that are held from outside, or of which the surveys may not show every holder.
std::vector<ReferenceId> roots_of(const Surveys& first, const Surveys& later, bool& restless) {
  std::vector<ReferenceId> roots;
  const auto spare = [&](const ReferenceId& id) {
    roots.push_back(id);
    restless = true;
  };
  for (const auto& [worker, survey] : first) {
    restless |= survey.restless;
    for (const auto& [id, entry] : survey.entries) {
      if (entry.rooted) roots.push_back(id);
      const Survey::Entry* again = entry_at(later, worker, id);
      if (again == nullptr || again->touched != entry.touched) spare(id);
      for (const WorkerId user : entry.users) {
        if (entry_at(first, user, id) == nullptr) spare(id);
      }
    }
  }
  for (const auto& [worker, survey] : later) {
    for (const auto& [id, entry] : survey.entries) {
      if (entry_at(first, worker, id) == nullptr) spare(id);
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

std::string Survey::write() const {
  WireWriter out;
  out.put<std::uint8_t>(restless ? 1 : 0).put<std::uint64_t>(entries.size());
  for (const auto& [id, entry] : entries) {
    out.put(id).put(entry.touched).put<std::uint8_t>(entry.rooted ? 1 : 0).put(entry.node);
    out.put<std::uint64_t>(entry.users.size()).append(std::as_bytes(std::span(entry.users)));
  }
  write_pairs(out, edges);
  write_pairs(out, references);
  return std::string(chars_of(out.bytes()));
}

Survey Survey::read(std::string_view bytes) {
  WireReader in(std::as_bytes(std::span(bytes)));
  Survey survey;
  survey.restless = in.get<std::uint8_t>() != 0;
  for (auto left = in.get<std::uint64_t>(); left > 0; --left) {
    Entry& entry = survey.entries[in.get<ReferenceId>()];
    entry = {in.get<std::uint64_t>(), in.get<std::uint8_t>() != 0, in.get<Node>()};
    for (auto users = in.get<std::uint64_t>(); users > 0; --users) entry.users.push_back(in.get<WorkerId>());
  }
  read_pairs(in, survey.edges);
  read_pairs(in, survey.references);
  return survey;
}

Garbage find_garbage(const Surveys& first, const Surveys& later) {
  using Place = std::pair<WorkerId, Node>;
  std::map<ReferenceId, Place> unreached;
  for (const auto& [worker, survey] : first) {
    for (const auto& [id, entry] : survey.entries) {
      if (entry.node != Survey::kNoNode) unreached.emplace(id, Place{worker, entry.node});
    }
  }

  Garbage garbage;
  std::set<Place> seen;
  std::vector<Place> open;
  const auto visit = [&](Place place) {
    if (seen.insert(place).second) open.push_back(place);
  };
  const auto reach = [&](const ReferenceId& id) {
    if (const auto value = unreached.extract(id)) visit(value.mapped());
  };
  for (const ReferenceId& id : roots_of(first, later, garbage.restless)) reach(id);
  while (!open.empty()) {
    const Place place = open.back();
    open.pop_back();
    const Survey& survey = first.at(place.first);
    for (auto [edge, end] = survey.edges.equal_range(place.second); edge != end; ++edge)
      visit({place.first, edge->second});
    for (auto [held, end] = survey.references.equal_range(place.second); held != end; ++held)
      reach(held->second);
  }
  for (const auto& [id, place] : unreached) garbage.values[place.first].push_back(id);
  return garbage;
}

}  // namespace tensorway::rpc::detail
