#include "tensorway/weights/planner.h"

#include <algorithm>
#include <map>
#include <set>
#include <unordered_map>

namespace tensorway::weights {
namespace {

std::optional<Box> intersect(const Box& left, const Box& right) {
  const auto range = [&](std::size_t dim) {
    return std::pair(std::max(left.offset[dim], right.offset[dim]),
                     std::min(left.offset[dim] + left.shape[dim], right.offset[dim] + right.shape[dim]));
  };
  for (std::size_t dim = 0; dim < left.shape.size(); ++dim) {
    if (range(dim).first >= range(dim).second) return std::nullopt;
  }
  Box common = left;
  for (std::size_t dim = 0; dim < left.shape.size(); ++dim) {
    common.offset[dim] = range(dim).first;
    common.shape[dim] = range(dim).second - range(dim).first;
  }
  return common;
}

/// Appends disjoint boxes that make up `box` without `hole`, which lies inside it.
void subtract(Box box, const Box& hole, std::vector<Box>& rest) {
  for (std::size_t dim = 0; dim < box.shape.size(); ++dim) {
    const auto keep = [&](std::int64_t start, std::int64_t end) {
      if (start == end) return;
      Box& side = rest.emplace_back(box);
      side.offset[dim] = start;
      side.shape[dim] = end - start;
    };
    keep(box.offset[dim], hole.offset[dim]);
    keep(hole.offset[dim] + hole.shape[dim], box.offset[dim] + box.shape[dim]);
    box.offset[dim] = hole.offset[dim];
    box.shape[dim] = hole.shape[dim];
  }
}

/// In bytes, from the first element of `outer` to that of `inner`.
std::int64_t distance(const Box& outer, const Box& inner, const Dims& strides) {
  std::int64_t bytes = 0;
  for (std::size_t dim = 0; dim < strides.size(); ++dim)
    bytes += (inner.offset[dim] - outer.offset[dim]) * strides[dim];
  return bytes;
}

/// A box of a tensor in the type in which it travels, and the targets that it fills.
struct Demand {
  const Tensor* tensor;
  const Box* box;
  ElementType sent;
  std::vector<std::uint32_t> targets{};
};

const Tensor& source_of(const TensorSpec& wanted,
                        const std::unordered_map<std::string_view, const Tensor*>& by_name) {
  const auto found = by_name.find(wanted.name);
  if (found == by_name.end()) throw InvalidArgument("the trainer publishes no " + label(wanted));
  const TensorSpec& held = found->second->spec;
  const auto refuse = [&](const char* advice) {
    throw InvalidArgument(label(wanted) + " is " + describe(held) + " at the trainer, and " +
                          describe(wanted) + " here; " + advice);
  };
  if (held.shape != wanted.shape) refuse("for a part of it, pass a Shard");
  const bool same = held.dtype == wanted.dtype && held.type == wanted.type;
  if (!same && !(held.type.is_float() && wanted.type.is_float()))
    refuse("only floating-point types are cast");
  return *found->second;
}

/// Orders tensors by their memory, so that tied ones are equivalent.
struct ByMemory {
  bool operator()(const Tensor* left, const Tensor* right) const {
    return std::tie(left->shards, left->spec.dtype) < std::tie(right->shards, right->spec.dtype);
  }
};

/// In the catalog's order, whatever that of the targets. Tied tensors make one demand.
std::vector<Demand> demands_of(const Catalog& catalog, std::span<const Array> targets) {
  std::unordered_map<std::string_view, const Tensor*> by_name;
  for (const Tensor& tensor : catalog.tensors) by_name.emplace(tensor.spec.name, &tensor);
  std::vector<std::pair<const Tensor*, std::uint32_t>> sources;
  for (std::uint32_t index = 0; index < targets.size(); ++index)
    sources.emplace_back(&source_of(targets[index].tensor, by_name), index);
  std::ranges::sort(sources);

  std::vector<Demand> demands;
  std::map<const Tensor*, std::vector<std::size_t>, ByMemory> demands_by_memory;
  // For each view, its demand and the first target that is it.
  std::map<ViewKey, std::pair<std::size_t, const Array*>> filled;
  for (const auto& [tensor, index] : sources) {
    const Array& target = targets[index];
    if (target.box.empty()) continue;
    // The cast happens at whichever end makes fewer bytes travel.
    const ElementType sent =
        target.tensor.type.width <= tensor->spec.type.width ? target.tensor.type : tensor->spec.type;
    std::vector<std::size_t>& related = demands_by_memory[tensor];
    const auto same = std::ranges::find_if(related, [&](std::size_t other) {
      return *demands[other].box == target.box && demands[other].sent == sent;
    });
    const std::size_t demand = same == related.end() ? related.emplace_back(demands.size()) : *same;
    if (demand == demands.size()) demands.push_back({tensor, &target.box, sent});
    const auto [first, is_new] = filled.try_emplace(view_key(target), demand, &target);
    if (is_new) demands[demand].targets.push_back(index);
    if (first->second.first != demand) {
      throw InvalidArgument(
          "the targets of " + label(first->second.second->tensor) + " and " + label(target.tensor) +
          " are tied, but their sources are not; tie those too, or give each its own memory");
    }
  }
  return demands;
}

/// Covers demands with shards, and builds each rank's selection from the parts.
class Cover {
 public:
  Cover(const Catalog& catalog, std::span<const Array> targets, std::string_view host)
      : targets_(targets), builders_(catalog.ranks.size(), SelectionBuilder(targets)) {
    for (const Rank& rank : catalog.ranks) remote_.push_back(rank.host != host);
  }

  void add(const Demand& demand) {
    std::vector<Box> missing{*demand.box};
    std::vector<Box> rest;
    std::span<const Shard> shards = demand.tensor->shards;
    while (!missing.empty() && !shards.empty()) {
      const Box& held = shards[0].box;
      const std::span replicas(shards.begin(), std::ranges::find_if(shards, [&](const Shard& shard) {
                                 return shard.box != held;
                               }));
      shards = shards.subspan(replicas.size());
      rest.clear();
      for (Box& box : missing) {
        if (const std::optional<Box> part = intersect(box, held)) {
          add_part(demand, best_of(replicas, demand.tensor->spec.type), *part);
          subtract(std::move(box), *part, rest);
        } else {
          rest.push_back(std::move(box));
        }
      }
      missing.swap(rest);
    }
    if (missing.empty()) return;
    throw InvalidArgument("no rank of the trainer holds the part of " +
                          label(targets_[demand.targets[0]].tensor) + " of shape " +
                          describe(missing[0].shape) + " at offset " + describe(missing[0].offset));
  }

  std::vector<Selection> finish() && {
    std::vector<Selection> by_rank;
    by_rank.reserve(builders_.size());
    for (SelectionBuilder& builder : builders_) by_rank.push_back(std::move(builder).finish());
    return by_rank;
  }

 private:
  [[nodiscard]] const Shard& best_of(std::span<const Shard> replicas, ElementType stored) const {
    if (element_count(replicas[0].box.shape) * stored.width <= kMaxLowestRankBytes) return replicas[0];
    return *std::ranges::min_element(replicas, {}, [&](const Shard& shard) {
      return std::pair<bool, std::int64_t>(remote_[shard.rank], builders_[shard.rank].bytes());
    });
  }

  void add_part(const Demand& demand, const Shard& shard, const Box& part) {
    const ElementType stored = demand.tensor->spec.type;
    Slice slice{shard.position, part.shape, row_major_strides(shard.box.shape, stored.width), stored,
                demand.sent};
    slice.position += distance(shard.box, part, slice.strides);
    std::vector<Placement> placements;
    for (const std::uint32_t index : demand.targets)
      placements.push_back({index, distance(*demand.box, part, targets_[index].strides)});
    builders_[shard.rank].add(slice, placements);
  }

  std::span<const Array> targets_;
  std::vector<SelectionBuilder> builders_;
  std::vector<bool> remote_;
};

}  // namespace

std::vector<Selection> plan_fetch(const Catalog& catalog, std::span<const Array> targets,
                                  std::string_view host) {
  Cover cover(catalog, targets, host);
  for (const Demand& demand : demands_of(catalog, targets)) cover.add(demand);
  return std::move(cover).finish();
}

Selection plan_snapshot(const Catalog& own, std::span<const Array> sources) {
  SelectionBuilder builder(sources);
  std::set<std::int64_t> filled;
  for (std::uint32_t index = 0; index < sources.size(); ++index) {
    const ElementType type = sources[index].tensor.type;
    for (const Shard& shard : own.tensors[index].shards) {
      if (!filled.insert(shard.position).second) continue;
      const Placement whole{index};
      builder.add(
          {shard.position, shard.box.shape, row_major_strides(shard.box.shape, type.width), type, type},
          {&whole, 1});
    }
  }
  return std::move(builder).finish();
}

}  // namespace tensorway::weights
