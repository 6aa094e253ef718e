#include "tensorway/weights/relay_tree.h"

#include <set>

namespace tensorway::weights {

void RelayTree::add(Id id, const std::string& host, Reach reach) {
  members_[id] = {.host = hosts_.try_emplace(host, hosts_.size()).first->second, .reach = reach};
}

std::optional<RelayTree::Id> RelayTree::assign(Id id, Version version, Version base) {
  Member& asker = members_.at(id);
  if (asker.version == version) {
    // One that has finished has nothing left to fetch, and others may still be fetching from it.
    if (!asker.fetching) return std::nullopt;
    ++asker.failures;
    const auto source = asker.source ? members_.find(*asker.source) : members_.end();
    if (source != members_.end() && source->second.version == version) source->second.failed = true;
  } else {
    asker = {.host = asker.host,
             .reach = asker.reach,
             .version = version,
             .base = base,
             .fetching = true,
             .order = ++last_order_};
  }
  asker.source.reset();
  asker.depth = 1;
  if (asker.failures < kMaxFailures) asker.source = choose(asker);
  if (asker.source) {
    const Member& source = members_.at(*asker.source);
    asker.depth += source.depth;
    asker.source_host = source.host;
    // It then gets whole chunks, and has no deltas to pass on.
    if (source.base != asker.base) asker.base = 0;
  }
  return asker.source;
}

void RelayTree::finish(Id id) {
  Member& member = members_.at(id);
  member.fetching = false;
  member.depth = 0;
  member.source.reset();
}

std::optional<RelayTree::Id> RelayTree::choose(const Member& asker) {
  const auto is_live = [&](const Member& member) {
    return member.version == asker.version && !member.failed;
  };
  // The hosts that send to another host, and the members that send to one on their own.
  std::vector<bool> sending(hosts_.size());
  std::set<Id> busy;
  for (const auto& [id, member] : members_) {
    if (!is_live(member) || !member.source) continue;
    if (member.source_host == member.host) {
      busy.insert(*member.source);
    } else {
      sending[member.source_host] = true;
    }
  }
  std::optional<Id> best;
  // Lower is better. The last is chance, which spreads the choices of the ranks over the hosts.
  std::tuple<bool, bool, std::size_t, std::uint64_t> best_cost;
  for (const auto& [id, member] : members_) {
    if (!is_live(member) || member.reach == Reach::kNobody ||
        (member.fetching && member.order >= asker.order))
      continue;
    const bool remote = member.host != asker.host;
    // A relay has only the deltas that it has been sent itself.
    const bool lacks_deltas = asker.base != 0 && member.base != asker.base;
    const bool reachable = member.reach == Reach::kAnyHost || member.reach == asker.reach;
    if (remote && (!reachable || sending[member.host] || lacks_deltas)) continue;
    const decltype(best_cost) cost{remote, !remote && busy.contains(id), member.depth, random_()};
    if (best && best_cost < cost) continue;
    best = id;
    best_cost = cost;
  }
  return best;
}

}  // namespace tensorway::weights
